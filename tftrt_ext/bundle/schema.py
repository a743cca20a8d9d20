"""Define the bundle's layout for the writer and the reader. ops/bundle/bundle_format.cc agrees."""

from __future__ import annotations

import struct

MAGIC = b"TFTRTEXT"
VERSION = 3
HEADER = struct.Struct("<8sQQQ32s")
"""The header holds the magic, the version, the index's offset and size, and its SHA-256."""
INTEGER = struct.Struct("<q")
ALIGNMENT = 64

MAX_INDEX_BYTES = 1 << 28
MAX_COUNT = 1 << 20
"""A list has at most this many items, and a string this many bytes."""

OPTIONS = (
    ("allow_build_at_runtime", bool),
    ("maximum_cached_engines", int),
    ("batch_only", bool),
    ("workspace_bytes", int),
    ("optimization_level", int),
    ("hardware_compatible", bool),
    ("version_compatible", bool),
    ("tf32", bool),
    ("pads_batch", bool),
    ("padding_percent", int),
    ("shares_weights", bool),
    ("grows_profiles", bool),
    ("build_in_background", bool),
)
"""The fields of `EngineOptions`, in their stored order."""
OPTION_COUNTS = {1: 7, 2: 13, 3: 13}
"""How many of them each version stores."""

FIELDS = (
    "has_guard",
    "text_inputs",
    "text_outputs",
    "waits_for_host",
    "overflow_guard",
    "same_compute_capability",
    "refittable",
)
"""The optional fields of `Segment` and `EngineOptions`, which version 3 stores by name.

Each is a bool, an int or a tuple of ints, and is left out while it has its default. To add one,
list it here, and if C++ needs it in `ReadField` of ops/bundle/bundle_format.cc.
"""


def aligned(offset: int) -> int:
    return -(-offset // ALIGNMENT) * ALIGNMENT
