"""How far outputs are from the expected ones. Each metric is defined here, and only here."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from tftrt_ext.errors import InputError

COSINE, USERS = "cosine distance", "error_metric"
Outputs = Mapping[str, np.ndarray]


class Distance(NamedTuple):
    metric: str
    values: np.ndarray
    """One for each example, or one for the whole tensor. None at all for an empty tensor."""
    largest_difference: float = math.nan


Metric = Callable[[Outputs, Outputs], dict[str, Distance]]
"""Takes the expected outputs of one request, then the actual ones."""


def distance(expected: np.ndarray, actual: np.ndarray, rows: int = 1) -> Distance:
    """Floats by cosine distance, and other values by the share of them that differ."""
    expected, actual = np.asarray(expected), np.asarray(actual)
    metric = COSINE if "float" in expected.dtype.name else "share that differs"
    if expected.shape != actual.shape:
        return Distance(metric, np.array([math.inf]), math.inf)
    if not expected.size:
        return Distance(metric, np.zeros(0), 0.0)
    if metric != COSINE:
        differs = (expected != actual).reshape(rows, -1)
        return Distance(metric, differs.mean(1), float(differs.any()))
    a, b = (x.astype(np.float64).reshape(rows, -1) for x in (expected, actual))
    # Infinities that both hold, as in masked logits, are agreement.
    shared = ~np.isfinite(a) & ((a == b) | (np.isnan(a) & np.isnan(b)))
    a, b = np.where(shared, 0, a), np.where(shared, 0, b)
    with np.errstate(all="ignore"):
        # For vectors of equal norm this is the cosine distance. Unlike that, it also sees a wrong
        # scale, which is all that can be wrong with a single number.
        squared = np.sum((a - b) ** 2, 1)
        lengths = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
        values = np.where(lengths == 0, squared > 0, squared / (2 * lengths))
        is_finite = np.isfinite(squared)
        largest = float(np.abs(a - b).max()) if is_finite.all() else math.inf
    return Distance(metric, np.where(is_finite, values, math.inf), largest)


def by_tensor(expected: Outputs, actual: Outputs) -> dict[str, Distance]:
    return {name: distance(array, actual[name]) for name, array in expected.items()}


def by_example(expected: Outputs, actual: Outputs) -> dict[str, Distance]:
    """Examples of under 8 numbers count as one: two logits near zero point in any direction."""
    return {
        name: distance(x, actual[name], len(x) if np.ndim(x) > 1 and x.size >= 8 * len(x) else 1)
        for name, x in expected.items()
    }


def from_user(function: Callable[[Outputs, Outputs], float]) -> Metric:
    def metric(expected: Outputs, actual: Outputs) -> dict[str, Distance]:
        value = function(expected, actual)
        try:
            number = float(value)
        except (TypeError, ValueError):
            number = math.nan
        if math.isnan(number):
            raise InputError(f"error_metric must return one number for a batch, not {value}.")
        return {"": Distance(USERS, np.array([number]))}

    return metric
