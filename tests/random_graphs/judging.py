"""Whether an answer is TensorFlow's, as far as rounding lets anyone say."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from tests.random_graphs.graphs import REFUSALS

FP32, RESPELLED, FP16 = (1e-4, 1e-6), (2e-3, 1e-6), (2e-2, 1e-3)
"""The tolerance, relative to an output's largest value, and the rounding error of one step.

RESPELLED is an FP16 model computed in FP32. It adds no -1e4 to a row that is masked throughout,
where TensorFlow rounds the scores to three decimals.
"""
UNSTABLE = "unstable"


class Expected:
    def __init__(self, graph, request):
        self._graph, self._request, self._is_finite = graph, request, True
        self.is_ordinary = all(map(np.size, request.values()))
        """Whether TensorFlow answers it, with no empty tensor on the way."""
        try:
            self.outputs = self._eager(self._notice)
        except REFUSALS:
            self.outputs, self.is_ordinary = None, False

    def _eager(self, watch):
        with tf.device("CPU:0"):
            return {k: np.asarray(y) for k, y in self._graph(self._request, watch).items()}

    def _notice(self, step, tensors):
        """What a maximum makes of NaN is up to the backend, and so are sums that overflow."""
        floats = (x.numpy() for x in tensors if x.dtype.is_floating)
        self._is_finite &= all((np.abs(x) < 1e18).all() for x in floats)
        self.is_ordinary &= all(0 not in x.shape for x in tensors)
        return tensors

    def mismatch(self, actual, precision, original):
        """None, UNSTABLE or what is wrong. `actual` is the outputs or an error.

        TensorFlow's optimizer changes some answers, and spares some errors. So `original`, which
        calls the source as a graph, has the last word.
        """
        found = self._compare(actual, self.outputs, precision)
        if found in (None, UNSTABLE):
            return found
        try:
            with tf.device("CPU:0"):
                outputs = {k: y.numpy() for k, y in original(self._request).items()}
        except tf.errors.OpError:
            outputs = None
        return self._compare(actual, outputs, precision)

    def _compare(self, actual, expected, precision):
        if isinstance(actual, Exception):
            return None if expected is None else f"it raises {str(actual)[-400:]}"
        if expected is None:
            return "it answers, where TensorFlow raises an error"
        verdict = None
        for name, want in expected.items():
            got = np.asarray(actual[name])
            want = np.asarray(want)
            if (got.dtype, got.shape) != (want.dtype, want.shape):
                return f"{name} is {got.dtype}{got.shape}, not {want.dtype}{want.shape}"
            wrong = _differs(got, want, precision[0])
            if wrong.any() and self._is_finite and self.outputs is not None:
                wrong = _differs(got, want, precision[0], self._wobble(name, precision[1]))
                if wrong.any():
                    sample = f"{got[wrong][:4]}, not {want[wrong][:4]}"
                    return f"{name}: {wrong.sum()} of {wrong.size} differ: {sample}"
                verdict = UNSTABLE
            elif wrong.any():
                verdict = UNSTABLE
        return verdict

    def _wobble(self, name, error):
        """How far each element moves when every step that rounds does so otherwise."""
        random, want = np.random.default_rng(0), self.outputs[name].astype(float)

        def disturb(step, tensors):
            if step.is_exact and error < FP16[1]:
                return tensors
            size = FP16[1] if "in_half" in step.text else error
            return [
                x + size * random.standard_normal(x.shape) * (np.abs(x) + _largest(x) / 8)
                if x.dtype.is_floating
                else x
                for x in tensors
            ]

        wobble = np.zeros(want.shape)
        for _ in range(12):
            try:
                wobble = np.maximum(wobble, np.abs(self._eager(disturb)[name] - want))
            except REFUSALS:  # Another branch was taken.
                return np.inf
        return np.nan_to_num(wobble, nan=np.inf)


def _largest(x):
    return np.abs(x)[np.isfinite(x)].max(initial=0)


def _differs(got, want, tolerance, wobble=0.0):
    if want.dtype.kind != "f":
        return np.asarray((got != want) & (wobble == 0))
    allowed = tolerance * max(_largest(want), 0.1) + 4 * wobble
    with np.errstate(invalid="ignore"):
        is_same = (got == want) | (np.isnan(got) & np.isnan(want))
        return np.asarray(~(is_same | (np.abs(got - want) <= allowed)))
