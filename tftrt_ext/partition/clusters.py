"""Group the nodes of a DAG into convex clusters. Nodes are integers, in topological order.

Levels do nearly all the work, in linear time. A node's level is the most times that a path to it
passes from an eligible node to another kind. A path that leaves a set of eligible nodes of one
level can only come back at a higher level, so each such set is convex. The few clusters that
result are then merged pairwise, wherever no other path joins the pair.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

Edges = Sequence[Sequence[int]]
"""For each node, the nodes that it needs."""


def connected_clusters(data: Edges, control: Edges, eligible: Sequence[bool]) -> list[list[int]]:
    """Clusters that data edges connect, no two of which can merge without making a cycle."""
    needs = [(*tensors, *waits) for tensors, waits in zip(data, control, strict=True)]
    level: list[int] = []
    for node, sources in enumerate(needs):
        steps = (level[s] + (eligible[s] and not eligible[node]) for s in sources)
        level.append(max(steps, default=0))

    # Control edges join too: two clusters of one level could otherwise wait for each other.
    sets = _Sets(len(needs))
    for node, sources in enumerate(needs):
        for source in sources:
            if eligible[node] and eligible[source] and level[node] == level[source]:
                sets.join(source, node)

    roots = {sets.find(node) for node in range(len(needs))}
    order = sorted(roots, key=lambda root: (level[root], eligible[root], root))
    _Contraction(sets, order, needs, data, eligible).run()
    return sets.groups(node for node, fit in enumerate(eligible) if fit)


def join_independent(clusters: Sequence[Sequence[int]], needs: Edges) -> list[list[int]]:
    """Join clusters that no path connects: one engine call costs less than two."""
    owner = list(range(len(needs)))
    for cluster in clusters:
        for node in cluster:
            owner[node] = cluster[0]
    heads = {cluster[0] for cluster in clusters}
    successors = _successors(needs, owner)
    waiting = dict.fromkeys(owner, 0)
    for targets in successors.values():
        for target in targets:
            waiting[target] += 1

    depth = dict.fromkeys(owner, 0)
    ready = [node for node, count in waiting.items() if not count]
    while ready:
        node = ready.pop()
        for target in successors[node]:
            depth[target] = max(depth[target], depth[node] + (node in heads))
            waiting[target] -= 1
            if not waiting[target]:
                ready.append(target)
    joined: dict[int, list[int]] = defaultdict(list)
    for cluster in clusters:
        joined[depth[cluster[0]]].extend(cluster)
    return [sorted(joined[key]) for key in sorted(joined)]


def _successors(needs: Edges, owner: Sequence[int]) -> dict[int, set[int]]:
    successors: dict[int, set[int]] = defaultdict(set)
    for node, sources in enumerate(needs):
        for source in sources:
            if owner[source] != owner[node]:
                successors[owner[source]].add(owner[node])
    return successors


class _Sets:
    """Disjoint sets."""

    def __init__(self, size: int) -> None:
        self._parent = list(range(size))

    def find(self, node: int) -> int:
        while self._parent[node] != node:
            self._parent[node] = self._parent[self._parent[node]]
            node = self._parent[node]
        return node

    def join(self, keep: int, other: int) -> None:
        self._parent[self.find(other)] = self.find(keep)

    def groups(self, nodes: Iterable[int]) -> list[list[int]]:
        groups = defaultdict(list)
        for node in nodes:
            groups[self.find(node)].append(node)
        return list(groups.values())


class _Contraction:
    """Merges neighbouring clusters, and keeps a topological order that bounds each search."""

    def __init__(
        self, sets: _Sets, order: list[int], needs: Edges, data: Edges, eligible: Sequence[bool]
    ) -> None:
        owner = [sets.find(node) for node in range(len(needs))]
        self._sets = sets
        self._eligible = eligible
        self._order: list[int | None] = list(order)
        self._place = {node: place for place, node in enumerate(order)}
        self._next = _successors(needs, owner)
        self._readers = _successors(data, owner)

    def run(self) -> None:
        merged = True
        while merged:
            merged = False
            for cluster in [node for node in self._order if node is not None]:
                while self._eligible[cluster] and cluster in self._place and self._grow(cluster):
                    merged = True

    def _current(self, edges: dict[int, set[int]], node: int) -> set[int]:
        edges[node] = {self._sets.find(target) for target in edges[node]} - {node}
        return edges[node]

    def _grow(self, cluster: int) -> bool:
        readers = {node for node in self._current(self._readers, cluster) if self._eligible[node]}
        if not readers:
            return False
        limit = max(self._place[node] for node in readers)
        direct = {n for n in self._current(self._next, cluster) if self._place[n] <= limit}
        indirect: set[int] = set()
        stack = list(direct)
        while stack:
            for node in self._current(self._next, stack.pop()):
                if node not in indirect and self._place[node] <= limit:
                    indirect.add(node)
                    stack.append(node)
        if readers <= indirect:
            return False
        self._merge(
            cluster, min(readers - indirect, key=self._place.__getitem__), direct | indirect
        )
        return True

    def _merge(self, cluster: int, reader: int, downstream: set[int]) -> None:
        start, stop = self._place[cluster], self._place.pop(reader)
        between = [node for node in self._order[start + 1 : stop] if node is not None]
        moved = [
            *(node for node in between if node not in downstream),
            cluster,
            *(node for node in between if node in downstream),
        ]
        self._order[start : stop + 1] = [*[None] * (stop + 1 - start - len(moved)), *moved]
        self._place |= {node: stop + 1 - len(moved) + i for i, node in enumerate(moved)}
        self._sets.join(cluster, reader)
        self._next[cluster] |= self._next.pop(reader, set())
        self._readers[cluster] |= self._readers.pop(reader, set())
