"""The rules, by family. A rule's docstring is its note in docs/ops.md."""

from tftrt_ext.lowering.rules import (  # noqa: F401
    arithmetic,
    blocks,
    convolution,
    elementwise,
    indexing,
    linear,
    normalization,
    pooling,
    quantization,
    reduction,
    resize,
    shaping,
    slicing,
)
