"""From data to ranges, and from ranges to each segment's lower-precision forms."""

from tftrt_ext.calibration.cache import merge_calibration_caches, write_tensorrt_calibration_cache
from tftrt_ext.calibration.live import save_live_calibration
from tftrt_ext.calibration.origin import identify
from tftrt_ext.calibration.pipeline import apply, cached_shapes, needs_data
from tftrt_ext.calibration.settings import Settings

__all__ = [
    "Settings",
    "apply",
    "cached_shapes",
    "identify",
    "merge_calibration_caches",
    "needs_data",
    "save_live_calibration",
    "write_tensorrt_calibration_cache",
]
