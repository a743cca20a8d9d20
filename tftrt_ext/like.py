"""Convert new weights as an earlier conversion of the same architecture was converted."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tftrt_ext import report
from tftrt_ext.core.options import BATCH_ONLY, Options
from tftrt_ext.core.records import TENSORFLOW, XLA
from tftrt_ext.core.segments import Segment
from tftrt_ext.errors import InputError, warn
from tftrt_ext.evaluation.metrics import USERS
from tftrt_ext.partition.model import PartitionedModel, without_segments
from tftrt_ext.partition.partitioner import partition_model
from tftrt_ext.precision import layers
from tftrt_ext.precision.editing import MATMUL_LIKE, name_of, op_types
from tftrt_ext.savedmodel.io.source import Source
from tftrt_ext.tools.rebuilding import require_bundles

# Every release lowers a model to these in the same order, whatever it puts between them.
_LANDMARKS = MATMUL_LIKE | op_types(
    "AveragePool Elu Erf GRU LSTM LayerNormalization LeakyRelu MaxPool Relu Resize Selu Sigmoid "
    "Softmax Softplus Tanh TopK"
)


class Earlier:
    """Read a converted model as the pattern for a new conversion."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        self.segments = [s for stored in require_bundles(self.folder) for s in stored.segments]
        self._report = report.read(self.folder) or {}

    def arguments(self) -> dict[str, Any]:
        """Return the converter's arguments that made it, as far as it records them."""
        stored = self.segments[0].records.options or self._arguments_from_segments()
        found = {name: value for name, value in stored.items() if name in vars(Options())}
        winners = {race["winner"] for race in self._report.get("races", ())}
        if found["precision_mode"] == "AUTO" or "FP16" in winners:  # The winners are followed.
            eight = {segment.precision for segment in self.segments} & {"INT8", "FP8"}
            found["precision_mode"] = min(eight, default="FP16")
            found |= {} if eight else dict.fromkeys(["max_error", "error_metric", "error_quantile"])
        if found["dynamic_shape_profile_strategy"] == BATCH_ONLY:
            found["dynamic_shape_profile_strategy"] = None
        if keys := list(self._report.get("signatures", ())):
            found["input_saved_model_signature_key"] = keys
        return found

    def _arguments_from_segments(self) -> dict[str, Any]:
        """Infer most arguments from the segments, since formats 1 and 2 store none."""
        order = ["FP32", "BF16", "FP16", "FP8", "INT8"]
        lowest = max(self.segments, key=lambda segment: order.index(segment.precision))
        engine, records = lowest.options, lowest.records
        found = {
            "precision_mode": records.live.precision if records.live else lowest.precision,
            "dynamic_shape_profile_strategy": BATCH_ONLY if engine.batch_only else "Range",
            "max_workspace_size_bytes": engine.workspace_bytes,
            "allow_tf32": engine.tf32,
            "live_calibration_requests": lowest.live_requests,
            "calibration_algorithm": records.algorithm,
        }
        shared = "allow_build_at_runtime maximum_cached_engines optimization_level"
        shared += " hardware_compatible version_compatible build_in_background"
        found |= {name: getattr(engine, name) for name in shared.split()}
        if (budget := records.budget) and budget.metric != USERS and not budget.is_default:
            found["max_error"] = budget.max_error
            if seen := budget.evidence:
                found |= {"error_metric": seen.metrics or None, "error_quantile": seen.quantile}
        return found

    def matched(self, model: PartitionedModel, options: Options) -> PartitionedModel:
        """Give each segment its forerunner, and leave out those whose engines lost a race."""
        left, pairs = list(model.segments), {}
        for old in self.segments:
            if new := next((s for s in left if not any(_differences([old], [s]))), None):
                left, pairs[new.name] = [s for s in left if s is not new], old
        winners = [race["winner"] for race in self._report.get("races", ())]
        lost = [winner for winner in winners if winner in (TENSORFLOW, XLA)]
        if len(pairs) < len(self.segments) or len(left) > len(lost):
            self._check_architecture(model, options)
        else:
            compiled = [s.name for s, winner in zip(left, lost, strict=False) if winner == XLA]
            reasons = {s.name: "its engine lost its race in the earlier conversion" for s in left}
            model = without_segments(model, reasons, compiled)
        segments = (replace(s, forerunner=pairs.get(s.name)) for s in model.segments)
        return replace(model, segments=tuple(segments))

    def _check_architecture(self, model: PartitionedModel, options: Options) -> None:
        """Cut the earlier model as the new one was cut, since another release may have made it."""
        source = Source(self.folder, model.source.tags)
        keys = source.choose_signatures(model.signatures)
        again = partition_model(source, keys, options, model.ranks)
        if cause := next(_differences(again.segments, model.segments), None):
            raise InputError(
                f"The model does not have the architecture of {self.folder}: {cause}. "
                "Convert it afresh, with no earlier conversion to follow."
            )
        warn(
            f"{self.folder} was cut into other engine nodes, by another release or with other "
            "options. The nodes that it lacks get their profiles and precision from the data."
        )


def _differences(old: Sequence[Segment], new: Sequence[Segment]) -> Iterator[str]:
    sides = ([part for segment in side for part in _outline(segment)] for side in (new, old))
    for (name, ours), (_, theirs) in itertools.zip_longest(*sides, fillvalue=("", "nothing")):
        if ours != theirs:
            yield f"it has {ours}{f' at {name!r}' * bool(name)}, in place of {theirs}"


def _outline(segment: Segment) -> Iterator[tuple[str, str]]:
    """Describe what new weights leave unchanged, each part with its name."""
    for binding in segment.inputs:
        yield binding.name, f"an input of {binding.dtype}{list(binding.shape)}"
    for node in segment.variants["float"].model.graph:
        if node.op_type in _LANDMARKS:
            layer = layers.as_layer(node)
            has_weights = layer is not None and layer.weights is not None
            weights = f" with weights of {list(layer.weights.shape)}" if has_weights else ""  # type: ignore[union-attr]
            yield node.metadata_props.get("tf_node", name_of(node)), f"a {node.op_type}{weights}"
    for binding in segment.outputs:
        yield binding.name, f"an output of {binding.dtype}, with rank {len(binding.shape)}"
