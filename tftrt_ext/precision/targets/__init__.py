"""What each kind of backend needs after the canonical passes. See docs/format.md."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from tftrt_ext.precision import guards
from tftrt_ext.precision.job import Job
from tftrt_ext.precision.passes import Pass
from tftrt_ext.precision.targets import (
    clips,
    fused,
    loops,
    narrow,
    non_finite,
    tensorrt_8,
    tensorrt_8_attention,
    tensorrt_8_kernels,
)


@dataclass(frozen=True)
class Target:
    form: str
    passes: Sequence[Pass]
    suits: Callable[[ir.Model, Job], bool] = lambda model, job: True
    float32_nodes: Callable[[ir.Model], tuple[str, ...]] = lambda model: ()


_STRONG = [
    fused.scale_queries,
    guards.pin(*guards.RULES, guards.norms, guards.gated_units),
    narrow.narrow,
    loops.narrow_sequences,
    loops.hold_casts_back,
]

TARGETS = (
    Target("strong", _STRONG),
    Target("attention", [fused.use_attention_op, *_STRONG], suits=fused.has_attention),
    Target(
        "weak",
        [
            tensorrt_8.widen_narrow_lstms,
            tensorrt_8_attention.scale_by_one_number,
            tensorrt_8_attention.select_shown_scores,
            guards.pin(*guards.RULES),
            tensorrt_8_attention.sum_for_one_query,
            tensorrt_8_attention.expand_later_masks,
            tensorrt_8_attention.merge_heads,
            tensorrt_8_attention.zero_dead_rows_later,
            tensorrt_8_kernels.release_selections,
            tensorrt_8_kernels.approximate_gelus,
            tensorrt_8_kernels.raise_cubes,
            tensorrt_8.fold_smoothed_weights,
            tensorrt_8.spell_out_log_softmax,
            tensorrt_8.keep_foreign_residuals_apart,
            tensorrt_8.reduce_integers_exactly,
            clips.remove,
            non_finite.hide,
        ],
        float32_nodes=tensorrt_8.float32_nodes,
    ),
)
