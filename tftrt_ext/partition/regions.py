"""Decide which clusters are worth an engine, and why every other node stays in TensorFlow."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tftrt_ext.core.graph import Ref, Region
from tftrt_ext.graph.function import ARG, Function, Node
from tftrt_ext.lowering.analysis.dim_dependencies import DimDependencies
from tftrt_ext.partition import assertions, dynamic_dim_cuts, roles, work
from tftrt_ext.partition.clusters import connected_clusters, join_independent
from tftrt_ext.savedmodel.tf1 import tf1_flow

_PLUMBING = frozenset({"_Arg", "Const", "NoOp"})
_MANY_WEIGHTS = 2**14
_LEAST_WORK = 2**10
"""With this many multiply-adds, an op that does a quarter of all the work is worth an engine."""
_OUT, _MAIN, _APART = range(3)


@dataclass(frozen=True)
class Terms:
    """Say how one function is cut."""

    minimum_size: int
    most_regions: int
    thrifty: bool = False
    """Light work must earn its engine call. False where the user has said what is worth one."""
    is_body: bool = False
    checks: frozenset[str] = frozenset()
    extents: DimDependencies = field(default_factory=dict)
    apart: Mapping[str, str] = field(default_factory=dict)
    """The nodes that must not share an engine with heavy work, each with the reason."""


@dataclass(frozen=True)
class Partition:
    regions: tuple[Region, ...]
    """Each one comes after those that it needs."""
    reasons: Mapping[str, str]
    """For each node that computes something and is in no region, why."""
    ignored: Mapping[str, Sequence[str]]
    """The control edges that were left out of account, by their source."""


def partition(graph: Function, refusals: Mapping[str, str], terms: Terms) -> Partition:
    return _Cut(tf1_flow.without_back_edges(graph), refusals, terms).run()


def computing(graph: Function) -> list[str]:
    """Return the nodes that are either in a region or have a reason."""
    idle = final_identities(list(graph))
    return [
        name
        for name, node in graph.nodes.items()
        if node.op not in _PLUMBING and name not in idle and not graph.is_constant(node)
    ]


class _Cut:
    def __init__(self, graph: Function, refusals: Mapping[str, str], terms: Terms) -> None:
        self._graph, self._terms = graph, terms
        self._nodes = list(graph)
        names = computing(graph)
        self._reasons = {name: refusals[name] for name in names if name in refusals}
        self._is_whole = not self._reasons and not terms.is_body
        self._eligible = set(names) - self._reasons.keys()
        self._by_contents = roles.sized_by_contents(graph)
        self._apart = dict(terms.apart)
        for name in assertions.serving(graph, terms.checks - self._eligible):
            self._apart[name] = "only an assert reads it"

        index = {name: i for i, name in enumerate(graph.nodes)}
        signals = assertions.signals(graph, terms.checks, self._eligible)
        self._ignored: dict[str, list[str]] = defaultdict(list)
        self._needs = []
        for node in self._nodes:
            skipped = [s for s in node.after if s in signals and node.name in self._eligible]
            for source in skipped:
                self._ignored[source].append(node.name)
            data = [index[ref.node] for ref in node.inputs if ref not in graph.constants]
            self._needs.append(data + [index[s] for s in node.after if s not in skipped])

    def run(self) -> Partition:
        kept, declined = [], []
        for cluster in self._clusters():
            if objection := self._objection(self._members(cluster)):
                declined.append((cluster, objection))
            else:
                kept.append(cluster)
        kept = join_independent(kept, self._needs, self._go_together)
        for cluster, objection in declined:
            if host := self._host_of_asserts(cluster, kept):
                host[:] = sorted([*host, *cluster])
            else:
                self._decline(cluster, objection)
        most = self._terms.most_regions
        for cluster in sorted(kept, key=self._work, reverse=True)[most:]:
            reason = f"only the {most} heaviest segments are kept (TF_TRT_MAX_ALLOWED_ENGINES)"
            self._decline(cluster, reason)
        chosen = [nodes for nodes in map(self._members, kept) if nodes[0].name not in self._reasons]
        return Partition(regions_of(self._graph, chosen), self._reasons, dict(self._ignored))

    def _work(self, cluster: Sequence[int]) -> tuple[int, int]:
        nodes = self._members(cluster)
        return sum(work.multiply_adds(node, self._graph) for node in nodes), len(nodes)

    def _host_of_asserts(self, cluster: Sequence[int], kept: list[list[int]]) -> list[int] | None:
        """Find the engine that can check these asserts on its inputs' sizes, as its conditions."""
        nodes, own = self._members(cluster), set(cluster)
        checks = [node.name for node in nodes if node.op == "Assert"]
        if not checks or not all(roles.is_bookkeeping(self._graph, node) for node in nodes):
            return None
        waiting = set(own)
        for index, needs in enumerate(self._needs):
            waiting |= {index} if waiting.intersection(needs) else set()
        is_read = regions_of(self._graph, [nodes])[0].outputs
        if is_read or any(waiting.intersection(other) for other in kept):
            return None
        sources = {source for i in cluster for source in self._needs[i]} - own
        if any(self._nodes[i].op != ARG for i in sources) or self._apart.keys() & set(checks):
            return None
        return next((c for c in kept if sources <= {s for i in c for s in self._needs[i]}), None)

    def _members(self, cluster: Sequence[int]) -> list[Node]:
        return [self._nodes[i] for i in cluster]

    def _decline(self, cluster: Sequence[int], reason: str) -> None:
        for node in self._members(cluster):
            self._reasons[node.name] = self._apart.get(node.name, reason)

    def _clusters(self) -> list[list[int]]:
        """Cluster and cut until nothing changes: a cut may leave heavy work fewer dimensions."""
        while True:
            kinds = [
                _OUT if name not in self._eligible else _APART if name in self._apart else _MAIN
                for name in self._graph.nodes
            ]
            heavy = [
                k == _MAIN and roles.is_heavy(n) for k, n in zip(kinds, self._nodes, strict=True)
            ]
            clusters = connected_clusters(self._needs, kinds, heavy)
            found: dict[str, str] = {}
            for nodes in (self._members(c) for c in clusters if kinds[c[0]] == _MAIN):
                cut = dynamic_dim_cuts.unsettled(nodes, self._terms.extents, self._by_contents)
                # A cut is not worth the heavy work's engine, unless no profile could be trusted.
                leaves_enough = len(nodes) - len(cut) >= self._terms.minimum_size
                if leaves_enough or not cut.keys().isdisjoint(self._by_contents):
                    found |= cut
            if not found:
                return clusters
            self._apart |= found

    def _go_together(self, first: Sequence[int], second: Sequence[int]) -> bool:
        """Say whether two clusters may share an engine.

        They may not if heavy work would gain a dimension from light work, or one that contents
        decide.
        """
        sides = [{n.name: n for n in self._members(cluster)} for cluster in (first, second)]
        heavy = [any(map(roles.is_heavy, side.values())) for side in sides]
        extents = [dynamic_dim_cuts.extent_of(side, self._terms.extents) for side in sides]
        for own, other in ((0, 1), (1, 0)):
            if heavy[own] and not sides[other].keys().isdisjoint(self._apart):
                return False
            is_steady = heavy[other] and sides[other].keys().isdisjoint(self._by_contents)
            if heavy[own] and not is_steady and extents[other] - extents[own]:
                return False
        return True

    def _objection(self, nodes: Sequence[Node]) -> str | None:
        graph, least = self._graph, self._terms.minimum_size
        size = sum(n.op not in roles.FREE for node in nodes for n in (node, *node.inner_nodes()))
        if size and (self._is_whole or not self._terms.thrifty):  # As TF-TRT counts.
            size += len({ref for node in nodes for ref in node.inputs if ref in graph.constants})
        is_enough = self._terms.thrifty and any(map(self._is_worth_an_engine, nodes))
        if size < max(least, 1) and not is_enough:
            return f"its segment has {size} of the {least} nodes that minimum_segment_size asks"
        names = {node.name for node in nodes}
        read = (ref for node in nodes for ref in node.inputs)
        inputs = [ref for ref in read if ref not in graph.constants and ref.node not in names]
        if not inputs:
            return "its segment takes no input"
        if least > 1 and all(roles.is_bookkeeping(graph, node) for node in nodes):
            return "its segment only computes shapes and counters, which is quicker on the host"
        if not self._terms.thrifty:
            return None
        if nodes[0].name in self._apart:
            return self._apart[nodes[0].name]
        if self._is_whole or any(map(roles.is_heavy, nodes)):
            return None
        return self._too_light(nodes, inputs)

    def _is_worth_an_engine(self, node: Node) -> bool:
        """Say whether a node is worth an engine alone.

        A convolution or a wide dense layer is, and so is any layer that does much of the work.
        """
        weights = (self._graph.constants.get(ref) for ref in node.inputs)
        is_wide = any(w is not None and w.size >= _MANY_WEIGHTS for w in weights)
        if node.op.startswith(roles.CONVOLUTIONS) or (roles.is_heavy(node) and is_wide):
            return True
        own = 0 if self._terms.is_body else work.multiply_adds(node, self._graph)
        return own >= _LEAST_WORK and 4 * own >= self._whole_work

    @functools.cached_property
    def _whole_work(self) -> int:
        return sum(work.multiply_adds(node, self._graph) for node in self._nodes)

    def _too_light(self, nodes: Sequence[Node], inputs: Sequence[Ref]) -> str | None:
        graph = self._graph
        if all(roles.is_on_indices(graph, node) for node in nodes):
            return "its segment only handles indices and flags, which is not worth an engine call"
        for ref in inputs:
            if ref.node in self._by_contents and roles.has_dynamic_dim(graph, ref):
                origin = self._by_contents[ref.node].op
                return f"its segment is light, and its sizes depend on what {origin} finds"
        work = sum(n.op not in roles.VIEWS and not roles.is_on_indices(graph, n) for n in nodes)
        if work < self._terms.minimum_size:
            return "its segment has too little arithmetic to be worth an engine call"
        if self._terms.is_body and any(roles.is_small_index(graph.spec(ref)) for ref in inputs):
            return (
                "its segment is light work on sizes or counters, which is not worth an engine call"
            )
        outputs = regions_of(graph, [nodes])[0].outputs
        if any(roles.is_bookkeeping(graph, graph.nodes[ref.node]) for ref in outputs):
            return "its segment is light, and the host would wait for the sizes that it gives"
        return None


def final_identities(nodes: Sequence[Node]) -> set[str]:
    """Find the identities that only hold a result back until the function's effects are done."""
    final: set[str] = set()
    read: set[str] = set()
    for node in reversed(nodes):
        if node.op == "Identity" and node.name not in read:
            final.add(node.name)
        else:
            read.update(ref.node for ref in node.inputs)
    return final


def regions_of(graph: Function, clusters: Sequence[Sequence[Node]]) -> tuple[Region, ...]:
    owner = {node.name: i for i, cluster in enumerate(clusters) for node in cluster}
    exported = set(graph.results)
    for node in graph:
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
