"""Hold all that decides a segment's graph variants, besides its graph."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Smoothing:
    """Move an activation's outliers into the weights: x @ W = (x / factors) @ (factors * W)."""

    factors: np.ndarray
    limit: float
    """The range of x / factors."""
    low: float | None = None
    """If given, the integers span from this to `limit`, and not from `-limit`."""


@dataclass(frozen=True)
class QuantizationConfig:
    """Say which layers to quantize, and with what ranges."""

    layers: tuple[str, ...]
    ranges: Mapping[str, float]
    excluded: frozenset[str] = frozenset()
    """Other nodes, such as adds and pooling, that must read floats."""
    means: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Each channel's mean, by tensor, to cancel the shift that rounding the weights causes."""
    smoothing: Mapping[str, Smoothing] = field(default_factory=dict)
    """This holds each tensor's smoothing. Only MatMuls read a tensor smoothed."""
    correlations: Mapping[str, float] = field(default_factory=dict)
    """This holds each tensor's correlation between neighbouring positions. See `rounding.py`."""
    attention: bool = False
    """Whether the fused attention op computes in 8 bits too."""


@dataclass(frozen=True)
class PassOptions:
    precision: str = "FP32"
    peaks: Mapping[str, float] = field(default_factory=dict)
    """The largest magnitude that the data gave each watched tensor. See `watched_tensors.py`."""
    config: QuantizationConfig | None = None
    keep_float32: Collection[str] = ()
    approximates: bool = False
    """The data showed that the outputs bear GELU's tanh approximation."""
    imprecise: Collection[str] = ()
    """A plan failed its check until these nodes were in FP32."""
    assumes: bool = True
    """Whether a mask may be taken to hold what it did in the data. The guard then checks that."""
