"""Whether an answer is TensorFlow's, as far as rounding lets anyone say."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from tests.random_graphs import patterns
from tests.random_graphs.graphs import REFUSALS

FP32, FP16 = (1e-4, 1e-6), (2e-2, 1e-3)
"""The tolerance, relative to an output's largest value, and the rounding error of one step."""
UNSTABLE = "unstable"


class Expected:
    def __init__(self, graph, request):
        self._graph, self._request, self._is_finite = graph, request, True
        self.is_ordinary = all(map(np.size, request.values()))
        """Whether TensorFlow answers it, with no empty tensor on the way."""
        self.is_extreme = False
        """Whether a guard may object: to NaN, a number near FP16's limit or a dead row."""
        patterns.DEAD_ROWS.clear()
        try:
            self.outputs = self._eager(self._notice)
        except REFUSALS:
            self.outputs, self.is_ordinary = None, False
        self.is_extreme |= bool(patterns.DEAD_ROWS)

    def _eager(self, watch):
        with tf.device("CPU:0"):
            return {k: np.asarray(y) for k, y in self._graph(self._request, watch).items()}

    def _notice(self, step, tensors):
        """Where a sum overflows in FP32 too, the order of its terms decides."""
        floats = (x.numpy() for x in tensors if x.dtype.is_floating)
        self._is_finite &= all(_largest(x) < 1e18 for x in floats)
        if "reduce_prod" in step.text:  # So it does where some of a product's factors overflow.
            sizes = (np.nan_to_num(np.abs(np.float64(x)), posinf=0) for x in tensors)
            self._is_finite &= all(np.log(np.maximum(x, 1)).sum() < 88 for x in sizes)
        self.is_extreme |= not all((np.abs(np.float64(x)) < 3e4).all() for x in tensors)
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
        # Its GPU kernels make other things of a NaN, and the fallback runs on those.
        for device in reversed(tf.config.list_logical_devices()):
            try:
                with tf.device(device.name):
                    outputs = {k: y.numpy() for k, y in original(self._request).items()}
            except tf.errors.OpError:
                outputs = None
            if (found := self._compare(actual, outputs, precision)) in (None, UNSTABLE):
                return found
        return found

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

    def is_unstable(self, precision):
        """Whether rounding alone moves an output so far that an engine's check may fail."""
        if self.outputs is None or not self._is_finite:
            return True
        for name, want in self.outputs.items():
            wobble = self._wobble(name, precision[1])
            scale = np.sqrt(np.mean(np.nan_to_num(np.float64(want), posinf=0, neginf=0) ** 2))
            if np.max(wobble, initial=0) > (0.01 * scale if want.dtype.kind == "f" else 0):
                return True
        return False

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
        # Noise parts equal numbers, but only rounding makes close ones equal.
        may_tie = error == FP16[1] and self.outputs[name].dtype == bool
        for watch in [disturb] * 12 + [_with_11_bits] * may_tie:
            try:
                wobble = np.maximum(wobble, np.abs(self._eager(watch)[name] - want))
            except REFUSALS:  # Another branch was taken.
                return np.inf
        return np.nan_to_num(wobble, nan=np.inf)


def _with_11_bits(step, tensors):
    """Rounds as FP16 does, but in FP32's range, so that no overflow is excused."""

    def rounded(x):
        fraction, exponent = np.frexp(x)
        return tf.constant(np.ldexp(np.float32(np.float16(fraction)), exponent))

    return [rounded(x.numpy()) if x.dtype == tf.float32 else x for x in tensors]


def _largest(x):
    return np.abs(x)[np.isfinite(x)].max(initial=0)


def _differs(got, want, tolerance, wobble=0.0):
    if want.dtype.kind != "f":
        return np.asarray((got != want) & (wobble == 0))
    allowed = tolerance * max(_largest(want), 0.1) + 4 * wobble
    with np.errstate(invalid="ignore"):
        is_same = (got == want) | (np.isnan(got) & np.isnan(want))
        return np.asarray(~(is_same | (np.abs(got - want) < allowed)))
