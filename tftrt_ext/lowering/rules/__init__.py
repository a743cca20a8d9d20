"""The rules, by family. A rule's docstring is its note in docs/ops.md."""

from tftrt_ext.lowering.rules import (  # noqa: F401
    arithmetic,
    blocks,
    convolution,
    detection,
    elementwise,
    indexing,
    linear,
    matrices,
    normalization,
    pooling,
    quantization,
    reduction,
    resize,
    shaping,
    slicing,
)
