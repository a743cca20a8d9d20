"""Compress TensorRT-RTX's small plans, which hold about 3 MB of CUDA source for each profile.

Only Python runs that backend, so C++ hands the stored bytes on as they are.
"""

from __future__ import annotations

import zlib

from tftrt_ext.core.segments import Plan

_MAGIC = b"TFTRTZIP"
_LARGEST = 64 << 20
"""A larger plan is mostly weights, which take long to compress and shrink little."""


def compressed(plan: Plan) -> bytes | memoryview:
    is_worthwhile = plan.target.startswith("tensorrt-rtx ") and len(plan.data) < _LARGEST
    return _MAGIC + zlib.compress(plan.data, 1) if is_worthwhile else plan.data


def expanded(stored: memoryview) -> memoryview:
    if stored[: len(_MAGIC)] != _MAGIC:
        return stored
    return memoryview(zlib.decompressobj().decompress(stored[len(_MAGIC) :], _LARGEST))
