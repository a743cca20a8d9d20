"""Run TensorFlow SavedModels on TensorRT. Importing this package registers its ops.

The names below, and those of `tftrt_ext.trt_convert`, are the public interface.
"""

from tftrt_ext.calibration import live as _live
from tftrt_ext.calibration import (
    merge_calibration_caches,
    save_live_calibration,
    write_tensorrt_calibration_cache,
)
from tftrt_ext.converter import TrtGraphConverterV2
from tftrt_ext.errors import InputError, StateError, TftrtError, TftrtWarning
from tftrt_ext.inference import load
from tftrt_ext.lowering import Builder, Unsupported, Value, lowers
from tftrt_ext.options import DEFAULT_TRT_CONVERSION_PARAMS, TrtConversionParams, TrtPrecisionMode
from tftrt_ext.runtime import NodeStats, stats
from tftrt_ext.trt_convert import supported_profile_strategies

__all__ = [
    "DEFAULT_TRT_CONVERSION_PARAMS",
    "Builder",
    "InputError",
    "NodeStats",
    "StateError",
    "TftrtError",
    "TftrtWarning",
    "TrtConversionParams",
    "TrtGraphConverterV2",
    "TrtPrecisionMode",
    "Unsupported",
    "Value",
    "load",
    "lowers",
    "merge_calibration_caches",
    "save_live_calibration",
    "stats",
    "supported_profile_strategies",
    "write_tensorrt_calibration_cache",
]

_live.install()
