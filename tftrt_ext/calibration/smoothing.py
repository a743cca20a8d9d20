"""Choose per-channel factors that trade an activation's outliers against the weights' range.

As in SmoothQuant (Xiao et al., 2023), a channel's factor is a power of its peak. The power is
chosen for each tensor, as the one with the least predicted rounding noise.
"""

from __future__ import annotations

import numpy as np

from tftrt_ext.calibration.state import Calibration
from tftrt_ext.calibration.statistics import Channels
from tftrt_ext.precision.editing import magnitude, name_of
from tftrt_ext.precision.job import Smoothing

_STRENGTHS = (0.5, 0.75, 1.0)
_WORTHWHILE_GAIN = 1.5
_LOUD_SHARE = 0.01


def smooth(calibration: Calibration) -> None:
    for q in calibration.quantizations if calibration.settings.precision == "INT8" else ():
        kernels: dict[str, list[np.ndarray]] = {}
        for layer in q.chosen():
            name = name_of(layer.data)
            if layer.weights is not None and layer.channel_axis == -1 and name in q.channels:
                kernel = layer.weights if layer.output_axis == 1 else layer.weights.T
                if len(kernel) == q.channels[name].peak.size and name not in q.trained:
                    kernels.setdefault(name, []).append(kernel)
        for name, found in kernels.items():
            if best := _best(found, q.channels[name], q.ranges[name]):
                q.smoothing[name] = best


def _best(kernels: list[np.ndarray], seen: Channels, limit: float) -> Smoothing | None:
    kernels = [kernel.astype(np.float32, copy=False) for kernel in kernels]
    # Only the loudest channels are turned down. One that was quiet in the data may be a feature
    # that fires rarely, so every channel keeps room for what the ordinary ones were seen to reach.
    ordered = np.sort(seen.peak)
    ordinary = ordered[-min(len(ordered), 1 + max(3, int(len(ordered) * _LOUD_SHARE)))]
    if not ordinary:
        return None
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
        factors = (np.maximum(seen.peak / ordinary, 1) ** strength).astype(np.float32)
        options.append(Smoothing(factors, float(np.max(seen.peak / factors))))
    best = min(options, key=noise)
    plain = Smoothing(np.ones(len(ordered), np.float32), limit)
    return best if noise(best) * _WORTHWHILE_GAIN < noise(plain) else None
