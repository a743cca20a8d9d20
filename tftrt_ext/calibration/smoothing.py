"""Choose per-channel factors that trade an activation's outliers against the weights' range.

This is SmoothQuant (Xiao et al., 2023): factor = activation peak ** a / weight peak ** (1 - a).
Here `a` is chosen for each tensor, as the one with the least predicted rounding noise.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

from tftrt_ext.calibration.statistics import Channels
from tftrt_ext.precision.editing import magnitude, name_of
from tftrt_ext.precision.layers import Layer
from tftrt_ext.precision.quantize import Smoothing

_STRENGTHS = (0.5, 0.75)
_WORTHWHILE_GAIN = 2.0
_MOST_SPREAD = 64.0
"""A channel that was quiet in the data may not be so in service, so its gain is limited."""


def choose(
    layers: Iterable[Layer], channels: Mapping[str, Channels], ranges: Mapping[str, float]
) -> dict[str, Smoothing]:
    kernels: dict[str, list[np.ndarray]] = {}
    for layer in layers:
        name = name_of(layer.data)
        if layer.weights is not None and layer.channel_axis == -1 and name in channels:
            kernel = layer.weights if layer.output_axis == 1 else layer.weights.T
            if len(kernel) == channels[name].peak.size:
                kernels.setdefault(name, []).append(kernel)
    chosen = {name: _best(found, channels[name], ranges[name]) for name, found in kernels.items()}
    return {name: smoothing for name, smoothing in chosen.items() if smoothing is not None}


def _best(kernels: list[np.ndarray], seen: Channels, limit: float) -> Smoothing | None:
    kernels = [kernel.astype(np.float32, copy=False) for kernel in kernels]
    rows = np.max([magnitude(kernel, 1) for kernel in kernels], axis=0)
    if not seen.peak.any() or not rows.any():
        return None
    peaks = np.maximum(seen.peak, seen.peak.max() / _MOST_SPREAD**2)
    rows = np.maximum(rows, rows.max() / _MOST_SPREAD**2)
    gains = sum(np.einsum("kn,kn->k", kernel, kernel) for kernel in kernels)
    power = seen.squares / seen.count

    def noise(option: Smoothing) -> float:
        """The output's noise power, up to a constant: from the activation, then the weights."""
        factors = option.factors
        columns = sum(np.sum(magnitude(k * factors[:, None], 0) ** 2.0) for k in kernels)
        return float(
            option.limit**2 * np.sum(factors**2 * gains) + columns * np.sum(power / factors**2)
        )

    options = []
    for strength in _STRENGTHS:
        factors = peaks**strength / rows ** (1 - strength)
        factors = np.clip(factors / np.median(factors), 1 / _MOST_SPREAD, _MOST_SPREAD**2)
        factors = factors.astype(np.float32)
        options.append(Smoothing(factors, float(np.max(seen.peak / factors))))
    best = min(options, key=noise)
    plain = Smoothing(np.ones(len(rows), np.float32), limit)
    return best if noise(best) * _WORTHWHILE_GAIN < noise(plain) else None
