"""Which clusters are worth an engine, and why every other node stays in TensorFlow."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tftrt_ext.core.graph import Graph, Node, Ref, Region
from tftrt_ext.partition.clusters import connected_clusters, join_independent

_FREE = frozenset({"Identity", "IdentityN", "Snapshot", "StopGradient"})
_PLUMBING = frozenset({"_Arg", "Const", "NoOp"})
_LONGEST_SHAPE = 8


@dataclass(frozen=True)
class Partition:
    regions: tuple[Region, ...]
    """Each one comes after those that it needs."""
    reasons: Mapping[str, str]
    """For each node that computes something and is in no region, why."""


def partition(
    graph: Graph, refusals: Mapping[str, str], *, minimum_size: int, most_regions: int
) -> Partition:
    nodes = list(graph.nodes.values())
    index = {node.name: i for i, node in enumerate(nodes)}
    idle = _final_identities(nodes)
    computes = [
        node.op not in _PLUMBING and node.name not in idle and not graph.is_constant(node)
        for node in nodes
    ]
    data = [[index[r.node] for r in node.inputs if r not in graph.constants] for node in nodes]
    control = [[index[name] for name in node.after] for node in nodes]
    eligible = [
        fit and node.name not in refusals for node, fit in zip(nodes, computes, strict=True)
    ]
    reasons = {
        node.name: refusals[node.name]
        for node, fit in zip(nodes, computes, strict=True)
        if fit and node.name in refusals
    }

    def decline(cluster: Sequence[int], reason: str) -> None:
        reasons.update((nodes[i].name, reason) for i in cluster)

    kept = []
    for cluster in connected_clusters(data, control, eligible):
        if objection := _objection(graph, [nodes[i] for i in cluster], minimum_size):
            decline(cluster, objection)
        else:
            kept.append(cluster)
    kept = join_independent(kept, [[*d, *c] for d, c in zip(data, control, strict=True)])
    for cluster in sorted(kept, key=len, reverse=True)[most_regions:]:
        decline(
            cluster,
            f"only the {most_regions} largest segments are kept (TF_TRT_MAX_ALLOWED_ENGINES)",
        )
    kept = [cluster for cluster in kept if nodes[cluster[0]].name not in reasons]
    return Partition(_regions(graph, [[nodes[i] for i in cluster] for cluster in kept]), reasons)


def _final_identities(nodes: Sequence[Node]) -> set[str]:
    """The identities that only hold a result back until the function's effects are done."""
    final: set[str] = set()
    read: set[str] = set()
    for node in reversed(nodes):
        if node.op == "Identity" and node.name not in read:
            final.add(node.name)
        else:
            read.update(ref.node for ref in node.inputs)
    return final


def _objection(graph: Graph, nodes: Sequence[Node], minimum_size: int) -> str | None:
    size = sum(node.op not in _FREE for node in nodes)
    if size < max(minimum_size, 1):
        return f"its segment has {size} of the {minimum_size} nodes that minimum_segment_size asks"
    names = {node.name for node in nodes}
    if all(ref in graph.constants or ref.node in names for node in nodes for ref in node.inputs):
        return "its segment takes no input"
    if minimum_size > 1 and all(_is_bookkeeping(graph, node) for node in nodes):
        return "its segment only computes shapes and counters, which is quicker on the host"
    return None


def _is_bookkeeping(graph: Graph, node: Node) -> bool:
    operands = () if node.op in ("Shape", "Size", "Rank") else map(graph.spec, node.inputs)
    return all(
        spec.dtype in ("int32", "int64", "bool")
        and spec.shape is not None
        and len(spec.shape) <= 1
        and all(dim is not None and dim <= _LONGEST_SHAPE for dim in spec.shape)
        for spec in (*operands, *node.outputs)
    )


def _regions(graph: Graph, clusters: Sequence[Sequence[Node]]) -> tuple[Region, ...]:
    owner = {node.name: i for i, cluster in enumerate(clusters) for node in cluster}
    exported = set(graph.results)
    for node in graph.nodes.values():
        exported.update(ref for ref in node.inputs if owner.get(ref.node) != owner.get(node.name))

    def region(number: int, nodes: Sequence[Node]) -> Region:
        read = (ref for node in nodes for ref in node.inputs if ref not in graph.constants)
        made = (Ref(node.name, port) for node in nodes for port in range(len(node.outputs)))
        return Region(
            tuple(node.name for node in nodes),
            tuple(dict.fromkeys(ref for ref in read if owner.get(ref.node) != number)),
            tuple(ref for ref in made if ref in exported),
        )

    return tuple(region(number, nodes) for number, nodes in enumerate(clusters))
