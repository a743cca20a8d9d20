"""The error budget: return the fewest layers to float that keep the outputs within `max_error`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tftrt_ext import progress
from tftrt_ext.calibration import sensitivity
from tftrt_ext.calibration.quantization import Quantization
from tftrt_ext.calibration.settings import Outputs, Settings
from tftrt_ext.core.records import BudgetResult
from tftrt_ext.core.segments import feed
from tftrt_ext.data.batches import Batch
from tftrt_ext.errors import InputError
from tftrt_ext.measure.runs import Hook, Runnable
from tftrt_ext.precision.quantize import Choice, quantize
from tftrt_ext.runtime.backends import onnx_runtime

HELD_OUT_BATCHES = 16
_PRUNING_TRIALS = 40

LayerId = tuple[str, str]
"""A segment's name, and the name of one of its layers."""


class HoldOut:
    """Sets aside one batch in four, up to `HELD_OUT_BATCHES`, spread over the data.

    A batch with a dimension outside those calibrated so far is never set aside, since its ranges
    may be the widest. If nothing can be, the first batches are both calibrated and measured.
    """

    def __init__(self, total: int | None) -> None:
        self._stride = max(4, (total or 0) // HELD_OUT_BATCHES)
        self._unseen: list[tuple[str, Batch]] = []
        self._seen: list[tuple[str, Batch]] = []

    def split(self, batches: Iterable[tuple[str, Batch]]) -> Iterator[tuple[str, Batch]]:
        """Yields the batches to calibrate on."""
        spans: dict[tuple[str, str, int], tuple[int, int]] = {}
        wait = 1
        for key, batch in batches:
            sizes = {
                (key, name, axis): size
                for name, array in batch.items()
                for axis, size in enumerate(array.shape)
            }
            covered = all(
                place in spans and spans[place][0] <= size <= spans[place][1]
                for place, size in sizes.items()
            )
            if covered and wait <= 0 and len(self._unseen) < HELD_OUT_BATCHES:
                self._unseen.append((key, batch))
                self._seen.clear()
                wait = self._stride - 1
                continue
            wait -= 1
            for place, size in sizes.items():
                low, high = spans.get(place, (size, size))
                spans[place] = (min(low, size), max(high, size))
            if not self._unseen and len(self._seen) < HELD_OUT_BATCHES:
                self._seen.append((key, batch))
            yield key, batch

    @property
    def batches(self) -> list[tuple[str, Batch]]:
        return self._unseen or self._seen

    @property
    def is_unseen(self) -> bool:
        return bool(self._unseen)


def cosine_distances(expected: np.ndarray, actual: np.ndarray, shortest: int = 8) -> np.ndarray:
    """One for each example, or one for the batch if an example has under `shortest` numbers.

    The direction of two logits near zero is arbitrary, and that of one number is only its sign.
    """
    if expected.shape != actual.shape:
        return np.ones(1)
    rows = (
        len(expected) if expected.ndim > 1 and expected.size >= shortest * len(expected) > 0 else 1
    )
    a, b = (np.asarray(x, np.float64).reshape(rows, -1) for x in (expected, actual))
    # Infinities that both hold, as in masked logits, are agreement.
    shared = ~np.isfinite(a) & ((a == b) | (np.isnan(a) & np.isnan(b)))
    a, b = np.where(shared, 0, a), np.where(shared, 0, b)
    with np.errstate(invalid="ignore", divide="ignore"):
        cosines = np.sum(a * b, 1) / (np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1))
    return np.where((a == b).all(1), 0, np.clip(1 - np.nan_to_num(cosines), 0, 2))


class _Estimate(NamedTuple):
    bound: float
    """The mean plus its standard error. The search aims at this, so that new data fits too."""
    mean: float

    @classmethod
    def of(cls, values: Sequence[float]) -> _Estimate:
        mean = float(np.mean(values))
        if len(values) < 2 or not math.isfinite(mean):
            return cls(mean, mean)
        return cls(mean + float(np.std(values, ddof=1)) / math.sqrt(len(values)), mean)


def _estimate(pairs: Sequence[tuple[Outputs, Outputs]], settings: Settings) -> _Estimate:
    """The user's metric averaged over batches, or the worst output's mean cosine distance."""
    if settings.error_metric is not None:
        values = [settings.error_metric(expected, actual) for expected, actual in pairs]
        try:
            estimate = _Estimate.of([float(value) for value in values])
        except (TypeError, ValueError):
            estimate = None
        if estimate is None or math.isnan(estimate.mean):
            raise InputError(f"error_metric must return one number for a batch, not {values}.")
        return estimate
    distances: dict[str, list[float]] = {}
    for expected, actual in pairs:
        for name, array in expected.items():
            array, other = np.asarray(array), np.asarray(actual[name])
            if array.dtype.kind in "fV" and (array.size or other.size):
                distances.setdefault(name, []).extend(cosine_distances(array, other))
    if not distances:
        raise InputError(
            "max_error measures the cosine distance of floating-point outputs, and this model "
            "gave none. Pass error_metric, such as the share of labels that changed."
        )
    bounds, means = zip(*map(_Estimate.of, distances.values()), strict=True)
    return _Estimate(max(bounds), max(means))


class _Trials:
    """Measures the whole model, with some layers in float, against the original."""

    def __init__(
        self,
        staged: Runnable,
        quantizations: Mapping[str, Quantization],
        batches: Sequence[tuple[str, Batch]],
        settings: Settings,
        on_trial: Callable[[], object],
    ) -> None:
        self._staged, self._quantizations, self._batches = staged, quantizations, batches
        self._settings, self._on_trial = settings, on_trial
        original: dict[str, Hook] = dict.fromkeys(quantizations, lambda inputs: None)
        self._expected = [staged.call(key, batch, original) for key, batch in batches]
        self._hooks: dict[str, tuple[tuple[str, ...], Hook]] = {}
        self.errors: dict[frozenset[LayerId], _Estimate] = {}

    def error(self, moved: Iterable[LayerId]) -> _Estimate:
        trial = frozenset(moved)
        if trial not in self.errors:
            hooks = {name: self._hook(name, trial) for name in self._quantizations}
            actual = [self._staged.call(key, batch, hooks) for key, batch in self._batches]
            pairs = list(zip(self._expected, actual, strict=True))
            self.errors[trial] = _estimate(pairs, self._settings)
            self._on_trial()
        return self.errors[trial]

    def _hook(self, name: str, moved: frozenset[LayerId]) -> Hook:
        quantization = self._quantizations[name]
        choice = quantization.choice({layer for segment, layer in moved if segment == name})
        if name not in self._hooks or self._hooks[name][0] != choice.layers:
            self._hooks.pop(name, None)  # Frees the last session before the next is made.
            self._hooks[name] = (choice.layers, _answer_with(quantization, choice))
        return self._hooks[name][1]


def _answer_with(quantization: Quantization, choice: Choice) -> Hook:
    if not choice.layers:
        return lambda inputs: None
    session = onnx_runtime.session(
        quantize(quantization.model, choice, quantization.settings.precision)
    )

    def answer(inputs: list[np.ndarray]) -> list[np.ndarray] | None:
        if not all(np.size(array) for array in inputs):
            return None
        return session.run(None, feed(quantization.segment, inputs))

    return answer


def search(
    staged: Runnable,
    quantizations: Mapping[str, Quantization],
    batches: Sequence[tuple[str, Batch]],
    settings: Settings,
    held_out: bool,
) -> BudgetResult:
    limit = settings.max_error
    assert limit is not None
    moved: list[LayerId] = []
    scores: dict[LayerId, float] = {}
    with progress.bar(None, "Meeting the error budget", unit="trial") as bar:
        trials = _Trials(staged, quantizations, batches, settings, bar.update)
        initial = trials.error(())
        if initial.bound > limit:
            scores = sensitivity.measure(staged, quantizations, batches)
            ranked = sorted(scores, key=lambda choice: -scores[choice])
            least = trials.error(ranked)
            if least.bound <= limit:
                moved = fewest(ranked, lambda chosen: trials.error(chosen).bound <= limit)
            elif least.mean < initial.mean and initial.mean > limit:
                moved = ranked
        error = trials.error(moved).mean
    return BudgetResult(
        max_error=float(limit),
        metric="cosine distance" if settings.error_metric is None else "error_metric",
        initial_error=initial.mean,
        error=error,
        met=bool(error <= limit),
        moved=tuple(moved),
        sensitivity=tuple((*at, scores[at]) for at in sorted(scores, key=lambda at: -scores[at])),
        batches=len(batches),
        trials=len(trials.errors),
        held_out=held_out,
    )


def fewest(ranked: list[LayerId], suffices: Callable[[list[LayerId]], bool]) -> list[LayerId]:
    """A small subset that suffices, given that all of `ranked` does and none of it does not.

    Bisection finds the shortest prefix. Then ever smaller runs of it are dropped, least sensitive
    first, where the rest suffices. Unless the trials run out, no one layer of the result is spare.
    """
    low, high = 0, len(ranked)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if suffices(ranked[:middle]) else (middle, high)
    chosen = ranked[:high]
    trials = _PRUNING_TRIALS
    run = max(1, len(chosen) // 2)
    while run:
        # The last of the prefix is needed: bisection saw the others fail without it.
        end = len(chosen) - 1
        while end > 0 and trials:
            start = max(0, end - run)
            rest = chosen[:start] + chosen[end:]
            trials -= 1
            if suffices(rest):
                chosen = rest
            end = start
        run //= 2
    return chosen
