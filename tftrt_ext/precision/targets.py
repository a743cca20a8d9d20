"""List the canonical passes, and then those of each kind of backend. See docs/precision.md."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from tftrt_ext.core.segments import GraphVariant
from tftrt_ext.precision import passes
from tftrt_ext.precision.attention import canonicalize, parts, position_bias, softmax
from tftrt_ext.precision.fp16 import cast_to_16_bits, fp32_rules, integers, loop_casts
from tftrt_ext.precision.fused_ops import attention, rms_norms, rotary
from tftrt_ext.precision.guards import assumptions
from tftrt_ext.precision.int8 import quantize
from tftrt_ext.precision.pass_options import PassOptions
from tftrt_ext.precision.passes import Pass
from tftrt_ext.precision.rows import flatten_matmuls, select_early
from tftrt_ext.precision.tensorrt_8 import (
    attention_workarounds,
    clips,
    constant_products,
    explicit_types,
    fast_kernels,
    masked_means,
    non_finite,
    workarounds,
)

_plain_softmaxes = [*map(passes.rewriting, (softmax.Spelled, softmax.Shifted, softmax.Unsigned))]


def plain_softmaxes(model: ir.Model, options: PassOptions) -> bool:
    if options.precision == "FP32" or options.keep_float32:
        return False
    return sum(rewrite(model, options) for rewrite in _plain_softmaxes) > 0


CANONICAL: list[passes.Pass] = [
    plain_softmaxes,
    integers.compare_as_integers,
    canonicalize.respell,
    position_bias.pin_unshifted,
    assumptions.note_whole_inputs,
    quantize.add_pairs,
    select_early.select_rows_early,
    flatten_matmuls.flatten_matmuls,
]


@dataclass(frozen=True)
class Target:
    variant: str
    passes: Sequence[Pass]
    suits: Callable[[ir.Model, PassOptions], bool] = lambda model, options: True
    finish: Callable[[ir.Model], GraphVariant] = GraphVariant
    follows: str | None = None
    """It starts from this earlier target's graph, and not from the canonical one."""


_STRONG = [
    parts.scale_queries,
    fp32_rules.pin(*fp32_rules.RULES, fp32_rules.norms, fp32_rules.gated_units),
    cast_to_16_bits.narrow,
    loop_casts.narrow_sequences,
    loop_casts.hold_casts_back,
]


def _has_fused_ops(model: ir.Model, options: PassOptions) -> bool:
    finders = attention.find, rms_norms.find, rotary.find
    return options.precision != "FP32" and any(find(model) for find in finders)


TARGETS = (
    Target("strong", _STRONG),
    Target(
        "attention",
        [attention.fuse, rms_norms.fuse, rotary.fuse, *_STRONG, attention.add_extensions],
        suits=_has_fused_ops,
    ),
    Target(
        "weak",
        [
            constant_products.fold,
            workarounds.widen_narrow_lstms,
            attention_workarounds.scale_by_one_number,
            attention_workarounds.select_shown_scores,
            masked_means.drop_epsilons,
            fp32_rules.pin(*fp32_rules.RULES),
            attention_workarounds.sum_for_one_query,
            attention_workarounds.expand_later_masks,
            attention_workarounds.merge_heads,
            attention_workarounds.zero_dead_rows_later,
            attention_workarounds.repeat_a_lone_query,
            fast_kernels.release_selections,
            fast_kernels.approximate_gelus,
            fast_kernels.raise_cubes,
            fast_kernels.count_without_a_loop,
            fast_kernels.merge_rows_of_heads,
            workarounds.spell_out_log_softmax,
            workarounds.keep_foreign_residuals_apart,
            workarounds.reduce_integers_exactly,
            clips.remove,
            non_finite.hide,
        ],
        finish=lambda model: GraphVariant(model, workarounds.float32_nodes(model)),
    ),
    Target(
        "typed",
        [explicit_types.add_casts, non_finite.restore_halves],
        suits=explicit_types.are_needed,
        finish=explicit_types.variant,
        follows="weak",
    ),
)
