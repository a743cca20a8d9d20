"""Leave a network's first convolutions in float, where they make much of INT8's error.

They have little of the work, but every later layer amplifies their noise. Whether that matters
differs from one network to the next, so it is tried on a few examples. The finding joins the
statistics, and so reaches the cache.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Sequence

import numpy as np

from tftrt_ext.calibration.quantization import Quantization
from tftrt_ext.calibration.sensitivity import Answers
from tftrt_ext.calibration.settings import NO_LAYER
from tftrt_ext.calibration.simulation import Simulation
from tftrt_ext.calibration.state import Calibration
from tftrt_ext.data.batches import Batch
from tftrt_ext.measure import metrics
from tftrt_ext.measure.estimates import rows_of
from tftrt_ext.precision.editing import name_of
from tftrt_ext.precision.layers import Layer

REASON = "the first layers make much of the error"
_EXAMPLES = 16
_MOST_IN_FLOAT = 0.1
# Layers in float cost time, so the error must be one that matters, and must fall by this factor.
_HARMLESS = 1e-3
_WORTHWHILE_GAIN = 1.5
_NEARLY_AS_GOOD = 1.25


def remember(calibration: Calibration, key: str, batch: Batch) -> None:
    """Keep the batch for the trials, unless its signature has enough examples."""
    kept = sum(rows_of(earlier) for signature, earlier in calibration.sample if signature == key)
    if kept < _EXAMPLES and all(array.size for array in batch.values()):
        calibration.sample.append((key, batch))


def spare(calibration: Calibration) -> None:
    settings = calibration.settings
    if settings.precision != "INT8" or NO_LAYER in settings.keep_float:
        return
    if calibration.sample:
        _find(calibration)
    for q in calibration.quantizations:
        fragile = q.statistics.fragile - q.trained.keys()
        q.in_float |= {layer.name: REASON for layer in q.chosen() if layer.data.name in fragile}


def _find(calibration: Calibration) -> None:
    candidates = [(q, *found) for q in calibration.quantizations for found in _leading(q)]
    candidates.sort(key=lambda candidate: candidate[2])
    if not candidates:
        return
    # A signature may fix its batch size, and so refuse the shorter batches.
    for batches in ([(key, _cut(batch)) for key, batch in calibration.sample], calibration.sample):
        try:
            count = _best_count(len(candidates), _trials(calibration, batches, candidates))
        except Exception:  # TensorFlow's and ONNX Runtime's errors share no other base.
            continue
        for q, tensor, _ in candidates[:count]:
            q.statistics.fragile.add(tensor)
        return


def _leading(q: Quantization) -> list[tuple[str, float]]:
    """The first convolutions' inputs, each with the share of work in float up to its readers."""
    readers: dict[str, list[Layer]] = {}
    for layer in q.chosen():
        readers.setdefault(name_of(layer.data), []).append(layer)
    total = sum(q.work.values())
    in_float = total - sum(q.work.get(layer.name, 0) for layer in q.chosen())
    found = []
    for tensor, layers in readers.items() if total else ():
        in_float += sum(q.work.get(layer.name, 0) for layer in layers)
        is_open = tensor not in q.trained and all(layer.is_convolution for layer in layers)
        if not is_open or in_float > _MOST_IN_FLOAT * total:
            break
        found.append((tensor, in_float / total))
    return found


def _cut(batch: Batch) -> Batch:
    has_rows = all(array.shape[:1] == (rows_of(batch),) for array in batch.values())
    return {name: array[:_EXAMPLES] for name, array in batch.items()} if has_rows else batch


def _trials(
    calibration: Calibration,
    batches: Sequence[tuple[str, Batch]],
    candidates: Sequence[tuple[Quantization, str, float]],
) -> Callable[[int], float]:
    """The error, by how many of the candidates are read in float."""
    simulation = Simulation(calibration, batches)

    @functools.cache
    def error(count: int) -> float:
        moved = [
            (q.name, layer.name)
            for q, tensor, _ in candidates[:count]
            for layer in q.chosen()
            if layer.data.name == tensor
        ]
        return _error(simulation.answers(moved))

    return error


def _best_count(most: int, error: Callable[[int], float]) -> int:
    if error(0) <= _HARMLESS or error(most) * _WORTHWHILE_GAIN > error(0):
        return 0
    enough = error(most) * _NEARLY_AS_GOOD
    return bisect.bisect_left(range(most), True, 1, key=lambda count: error(count) <= enough)


def _error(answers: Answers) -> float:
    """The mean cosine distance, less any offset that all of an output's values share."""
    distances = [np.zeros(0)]
    for _, expected, actual in answers:
        for name, exact in expected.items():
            if metrics.is_float(exact):
                finite = exact[np.isfinite(exact)].astype(float)
                offset = finite.mean() if finite.size > 1 else np.float64(0)
                distances.append(metrics.each(exact - offset, actual[name] - offset).values)
    values = np.minimum(np.concatenate(distances), 1)
    return float(values.mean()) if values.size else 0.0
