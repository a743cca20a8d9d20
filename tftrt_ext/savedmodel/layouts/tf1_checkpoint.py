"""Find what a TF1 graph's saver restores: each variable's assignment, and its stored value."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tftrt_ext.core.graph import Ref
from tftrt_ext.graph import op_names, protos
from tftrt_ext.graph.constant_folding import is_numeric
from tftrt_ext.graph.function import Node, closure
from tftrt_ext.savedmodel.io.source import Source


@dataclass(frozen=True)
class Restored:
    assignment: str
    tensor: Ref
    """What the restore op reads from the checkpoint."""
    key: str
    part: str
    """Such as "32 64 16,16:-", if the variable is a part of the checkpoint's tensor."""

    def value(self, source: Source) -> np.ndarray:
        if not self.part:
            return source.value(self.key)
        cuts = (cut.partition(",") for cut in self.part.split()[-1].split(":"))
        index = tuple(slice(int(a), int(a) + int(n)) if n else slice(None) for a, _, n in cuts)
        return source.value(self.key)[index]


def restored(source: Source, nodes: Mapping[str, Node]) -> dict[str, Restored]:
    """Find the numeric variables, by their nodes' names. Other savers read other checkpoints."""
    root = protos.graph_ref(source.meta_graph.saver_def.restore_op_name).node
    steps = closure({root} & nodes.keys(), lambda name: nodes[name].needs)
    found = {}
    for node in (node for node in nodes.values() if node.name in steps):
        if node.op not in op_names.ASSIGNMENTS:
            continue
        variable, value = node.inputs
        while nodes[value.node].op == "Identity":
            value = nodes[value.node].inputs[0]
        restore = nodes[value.node]
        if restore.op == "RestoreV2" and is_numeric(restore.outputs[value.port].dtype):
            lists = [nodes[ref.node] for ref in restore.inputs[1:]]
            if all(listing.op == "Const" for listing in lists):
                key, part = (listing.get("value")[value.port].decode() for listing in lists)
                if source.has_value(key):
                    found[variable.node] = Restored(node.name, value, key, part)
    return found
