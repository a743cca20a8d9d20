"""Draw a model's functions: as a few blocks for the page, or node by node for Graphviz."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from tftrt_ext.partition.model import PartitionedFunction, PartitionedModel


def blocks(function: PartitionedFunction) -> dict[str, Any]:
    """Return blocks in running order, and the pairs of them that a tensor passes between."""
    graph = function.analysis.graph
    region_of = {name: i for i, at in enumerate(function.placements) for name in at.region.nodes}
    # Place 2i + 1 is engine node i, and place 2i is whatever runs just before it could.
    place: dict[str, int] = {}
    ops: dict[int, Counter[str]] = defaultdict(Counter)
    edges = set()
    for name, node in graph.nodes.items():
        sources = {place[ref.node] for ref in node.inputs if ref.node in place}
        if node.op == "_Arg" and not graph.is_constant(node):
            place[name] = -1
        elif name in region_of:
            place[name] = 2 * region_of[name] + 1
        elif name in function.reasons:
            place[name] = max((source + source % 2 for source in sources), default=0)
        else:
            continue
        ops[place[name]][node.op] += 1
        edges |= {(source, place[name]) for source in sources if source != place[name]}

    order = {spot: index for index, spot in enumerate(sorted(ops))}

    def block(spot: int) -> dict[str, Any]:
        if spot < 0:
            return {"kind": "inputs", "name": None, "ops": {}}
        name = function.placements[spot // 2].segment if spot % 2 else None
        kind = "engine" if name else "tensorflow"
        return {"kind": kind, "name": name, "ops": dict(ops[spot].most_common())}

    return {
        "blocks": [block(spot) for spot in order],
        "edges": sorted([order[source], order[target]] for source, target in edges),
    }


def graphviz(partitioned: PartitionedModel) -> str:
    lines = ["digraph model {", "node [shape=box, style=filled];"]
    for number, function in enumerate(partitioned.functions()):
        lines += _function(function, f"f{number}")
    return "\n".join([*lines, "}", ""])


def _function(function: PartitionedFunction, prefix: str) -> Iterator[str]:
    graph = function.analysis.graph
    ids = {
        name: f"{prefix}n{index}"
        for index, (name, node) in enumerate(graph.nodes.items())
        if not graph.is_constant(node) and node.op != "NoOp"
    }

    def node(name: str, colour: str, *notes: str) -> str:
        label = _quoted(graph.nodes[name].op, name, *notes)
        return f"{ids[name]} [label={label}, fillcolor={colour}];"

    yield f"subgraph cluster_{prefix} {{ label={_quoted(function.label)};"
    placed: set[str] = set()
    for index, at in enumerate(function.placements):
        yield f"subgraph cluster_{prefix}e{index} {{ label={_quoted(at.segment)};"
        yield from (node(name, "palegreen") for name in at.region.nodes)
        yield "}"
        placed.update(at.region.nodes)
    for name in ids:
        if name in function.reasons:
            yield node(name, "wheat", function.reasons[name])
        elif name not in placed:
            yield node(name, "white")
    for name, target in ids.items():
        sources = dict.fromkeys(ref.node for ref in graph.nodes[name].inputs)
        yield from (f"{ids[source]} -> {target};" for source in sources if source in ids)
    yield "}"


def _quoted(*lines: str) -> str:
    def escaped(line: str) -> str:
        printable = "".join(char if char.isprintable() else " " for char in line)
        return printable.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")

    return '"' + "\\n".join(map(escaped, lines)) + '"'
