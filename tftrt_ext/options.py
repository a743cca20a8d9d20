"""TF-TRT's parameter types, and the checks on the converter's arguments."""

from __future__ import annotations

import numbers
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import tensorflow as tf

from tftrt_ext.core.segments import PRECISIONS
from tftrt_ext.errors import InputError

DEFAULT_TRT_MAX_WORKSPACE_SIZE_BYTES = 2**63 - 513
"""As in TF-TRT, this means no limit but the GPU's memory."""


class Default(int):
    """A number that the user did not choose. It equals one that they did."""


DEFAULT_MINIMUM_SEGMENT_SIZE = Default(3)


class TrtPrecisionMode:
    FP32 = "FP32"
    FP16 = "FP16"
    BF16 = "BF16"
    INT8 = "INT8"
    FP8 = "FP8"
    AUTO = "AUTO"

    @staticmethod
    def supported_precision_modes() -> list[str]:
        names = [*PRECISIONS, TrtPrecisionMode.AUTO]
        return [*names, *map(str.lower, names)]


class TrtConversionParams(NamedTuple):
    """Six of the converter's arguments as one value. Given one, the converter ignores those six."""

    max_workspace_size_bytes: int = DEFAULT_TRT_MAX_WORKSPACE_SIZE_BYTES
    precision_mode: str = TrtPrecisionMode.FP32
    minimum_segment_size: int = DEFAULT_MINIMUM_SEGMENT_SIZE
    maximum_cached_engines: int = 1
    use_calibration: bool = True
    allow_build_at_runtime: bool = True


DEFAULT_TRT_CONVERSION_PARAMS = TrtConversionParams()


def whole_number(name: str, value: object, least: int, most: int | None = None) -> int:
    """Old scripts write sizes as floats, such as 8e9."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        whole = isinstance(value, numbers.Integral) or float(value).is_integer()
        number = int(value) if whole else None  # type: ignore[call-overload]
        if number is not None and least <= number and (most is None or number <= most):
            return number
    limits = f"from {least} up" if most is None else f"from {least} to {most}"
    raise InputError(f"{name} must be a whole number {limits}, not {value!r}.")


def is_auto(precision: object) -> bool:
    names = [*PRECISIONS, TrtPrecisionMode.AUTO]
    if str(precision).upper() not in names:
        raise InputError(f"precision_mode {precision!r} is unknown. Use one of {', '.join(names)}.")
    return str(precision).upper() == TrtPrecisionMode.AUTO


def patterns(name: str, given: Any) -> tuple[str, ...]:
    """One pattern may stand for a list of it."""
    is_listed = isinstance(given, Iterable) and not isinstance(given, str | bytes)
    listed: tuple[Any, ...] = () if given is None else tuple(given) if is_listed else (given,)
    if not all(isinstance(pattern, str) for pattern in listed):
        raise InputError(f"{name} must list name patterns or op types, not {given!r}.")
    return listed


def workspace_bytes(limit: object) -> int:
    """0 for no limit."""
    size = whole_number("max_workspace_size_bytes", 0 if limit is None else limit, 0)
    return 0 if size >= DEFAULT_TRT_MAX_WORKSPACE_SIZE_BYTES else size


def tf32(allowed: bool | None) -> bool:
    if allowed is None:
        return tf.config.experimental.tensor_float_32_execution_enabled()
    return bool(allowed)


def denied_ops() -> frozenset[str]:
    return frozenset(op.strip() for op in os.environ.get("TF_TRT_OP_DENYLIST", "").split(","))


def most_engines() -> int:
    name = "TF_TRT_MAX_ALLOWED_ENGINES"
    text = os.environ.get(name, "").strip() or "20"
    return whole_number(name, int(text) if text.isdecimal() else text, 0)
