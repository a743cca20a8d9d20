"""Build the report as JSON values. docs/report.md lists the keys."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tftrt_ext.build import inspection
from tftrt_ext.core.segments import Segment
from tftrt_ext.evaluation.recording import Recording
from tftrt_ext.partition.exclusions import KEPT
from tftrt_ext.partition.model import PartitionedFunction, PartitionedModel
from tftrt_ext.partition.regions import partition
from tftrt_ext.profiles.dim_origins import bounds
from tftrt_ext.report import shares
from tftrt_ext.report.diagram import blocks

Report = dict[str, Any]

_MOST_CANDIDATES = 12


def describe(partitioned: PartitionedModel, recording: Recording) -> Report:
    functions, examples = partitioned.functions(), recording.typical_shapes()
    ops: dict[str, Counter[str]] = {}
    converted = 0
    for function in functions:
        for at in function.placements:
            nodes = function.analysis.graph.nodes
            ops[at.segment] = Counter(nodes[name].op for name in at.region.nodes)
            converted += sum(nodes[name].op != "Identity" for name in at.region.nodes)
    outside = left_out(partitioned)
    shapes = {
        key: examples.get(key) or shares.assumed(partitioned.source.inputs(key))
        for key in partitioned.signatures
    }
    by_signature = shares.multiply_adds(partitioned, shapes, recording)
    counts = sum(by_signature, Counter[shares.Place]())
    total = counts.total()

    def engine(segment: Segment) -> dict[str, Any]:
        place = shares.Place(segment.name)
        whole = sum(each.total() for each in by_signature if place in each)
        return describe_engine(segment) | {
            "ops": dict(ops[segment.name].most_common()),
            "work_share": counts[place] / whole if whole else None,
            "calls_per_request": recording.calls_per_request(segment.name),
            "bounds": list(map(_plain, bounds(partitioned, segment, recording))),
        }

    return {
        "version": 1,
        "model": title(partitioned.source.folder),
        "signatures": {
            key: {
                "inputs": [
                    {"name": name, "dtype": spec.dtype, "shape": spec.shape and list(spec.shape)}
                    for name, spec in partitioned.source.inputs(key).items()
                ],
                "shapes": shapes[key],
                "shapes_were_seen": key in examples,
            }
            for key in partitioned.signatures
        },
        "nodes": {"in_engines": converted, "total": converted + sum(g["count"] for g in outside)},
        "multiply_adds": {
            "in_engines": sum(count for place, count in counts.items() if place.engine),
            "total": total,
            "main_cause": shares.main_cause(counts),
        },
        "engines": list(map(engine, partitioned.segments)),
        "races": list(map(_plain, partitioned.races)),
        "left_out": outside,
        "gains": _gains(functions),
        "functions": [{"signature": f.signature, "name": f.label, **blocks(f)} for f in functions],
        "accuracy": None,
        "speed": None,
        "not_checked": [],
    }


def title(folder: Path) -> str:
    """Return a model's name. A version's folder is named by a number, so its parent says more."""
    folder = Path(os.path.abspath(folder))
    return f"{folder.parent.name}/{folder.name}" if folder.name.isdecimal() else folder.name


def describe_engine(segment: Segment) -> dict[str, Any]:
    records, total = segment.records, segment.records.multiply_adds
    plans = defaultdict(list)
    contents = {found.profile: dataclasses.asdict(found) for found in records.plan_contents}
    checks = {
        found.profile: {"distance": found.distance, "made_up": found.is_made_up}
        for found in records.plan_checks
    }
    for plan in segment.plans:
        holds = {k: v for k, v in contents.get(plan.profile, {}).items() if k != "profile"}
        holds["check"] = checks.get(plan.profile)
        # Those that share their bytes count once.
        size = 0 if plan.index and plan is not segment.plans[0] else len(plan.data)
        plans[plan.profile].append({"target": plan.target, "bytes": size, **holds})
    target = segment.plans[0].target if segment.plans else ""
    return {
        "name": segment.name,
        "precision": segment.precision,
        "tf32": segment.options.tf32,
        "inputs": [dataclasses.asdict(binding) for binding in segment.inputs],
        "outputs": [dataclasses.asdict(binding) for binding in segment.outputs],
        "profiles": [
            {**dataclasses.asdict(profile), "text": str(profile), "plans": plans[index]}
            for index, profile in enumerate(segment.profiles)
        ],
        "build_errors": list(records.build_errors),
        "live_requests": segment.live_requests,
        "algorithm": records.algorithm,
        "activations": [
            {"name": name, "range": limit, **(_plain(records.histograms.get(name)) or {})}
            for name, limit in records.ranges.items()
        ],
        "quantized_share": records.quantized_multiply_adds / total if total else None,
        "float_layers": [
            {"node": layer.tf_node, "reason": layer.reason}
            for layer in records.layers
            if not layer.quantized
        ],
        "float32_nodes": [
            {"reason": reason, "nodes": nodes}
            for reason, nodes in inspection.pins(segment, target).items()
        ],
        "attention": inspection.attentions(segment),
        "budget": _plain(records.budget),
        "tasks": list(map(_plain, records.tasks)),
        "timing": _plain(records.timing),
    }


def _plain(record: Any) -> dict[str, Any] | None:
    return record and dataclasses.asdict(record)


def left_out(partitioned: PartitionedModel) -> list[dict[str, Any]]:
    """List the nodes that stay in TensorFlow, by op and reason, the largest group first."""
    groups = defaultdict(list)
    for function in partitioned.functions():
        for name, reason in function.reasons.items():
            if (op := function.analysis.graph.nodes[name].op) != "Identity":
                groups[function.culprits.get(name, op), reason].append(name)
    return [
        {"op": op, "reason": reason, "count": len(nodes), "nodes": nodes}
        for (op, reason), nodes in sorted(groups.items(), key=lambda item: -len(item[1]))
    ]


def _gains(functions: Sequence[PartitionedFunction]) -> list[dict[str, Any]]:
    """Estimate what supporting each refused op would bring, by cutting the graph again."""
    saved: Counter[str] = Counter()
    gained: Counter[str] = Counter()
    for function in functions:
        graph = function.analysis.graph
        candidates = Counter(
            node.op
            for node in (
                graph.nodes[name] for name in function.refusals if name in function.reasons
            )
            if node.name not in function.bodies
            and node.name not in function.culprits
            and function.refusals[node.name] != KEPT
            and node.outputs
            and all(
                spec.dtype not in _NEVER for spec in (*map(graph.spec, node.inputs), *node.outputs)
            )
        )
        if not candidates:
            continue
        engines, nodes = _count(function, None)
        for op, _ in candidates.most_common(_MOST_CANDIDATES):
            engines_then, nodes_then = _count(function, op)
            saved[op] += engines - engines_then
            gained[op] += nodes_then - nodes
    ranked = sorted(gained, key=lambda op: (-saved[op], -gained[op]))
    return [
        {"op": op, "engines_saved": saved[op], "nodes_gained": gained[op]}
        for op in ranked
        if gained[op] > 0
    ]


_NEVER = ("string", "resource", "variant")


def _count(function: PartitionedFunction, supported: str | None) -> tuple[int, int]:
    graph = function.analysis.graph
    refusals = {
        k: v
        for k, v in function.refusals.items()
        if k in graph.nodes and graph.nodes[k].op != supported
    }
    terms = dataclasses.replace(function.terms, most_regions=sys.maxsize)
    regions = partition(graph, refusals, terms).regions
    return len(regions), sum(len(region.nodes) for region in regions)
