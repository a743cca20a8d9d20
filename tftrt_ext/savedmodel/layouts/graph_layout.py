"""Edit a TF1 SavedModel, which is one graph whose signatures name tensors in it.

Signatures may share nodes, and feed tensors that others compute. So each one gets its own copy of
the nodes between its inputs and outputs, and only the graph's state is shared.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from google.protobuf.message import Message

from tftrt_ext.core.graph import Ref
from tftrt_ext.graph import attrs, protos, xla
from tftrt_ext.graph.function import ARG, Function, Names, Node, closure, identity, in_order, unique
from tftrt_ext.graph.function_library import Library
from tftrt_ext.graph.tf_internals import MetaGraphDef, collection_type
from tftrt_ext.savedmodel.compiled_variables import compiled_arguments
from tftrt_ext.savedmodel.io.source import Source
from tftrt_ext.savedmodel.layouts import base, tf1_checkpoint, tf1_variables
from tftrt_ext.savedmodel.layouts.base import BundleAsset, Entry
from tftrt_ext.savedmodel.layouts.variable_writes import Writes


class GraphLayout:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._graph = source.meta_graph
        self._nodes = protos.read_nodes(self._graph.graph_def.node, source.library.functions)
        self._restored = tf1_checkpoint.restored(source, self._nodes)
        self._outside: dict[str, dict[str, Ref]] = {}
        self._graphs = {key: self._signature(key) for key in source.choose_signatures(None)}
        self._graphs[""] = self._cut("", (), (), base.init_ops(self._graph))
        writes = Writes(source.library)
        self._written = {
            self._outside[key][arg] for key, f in self._graphs.items() for arg in writes.written(f)
        }

    def entries(self, keys: Sequence[str]) -> list[Entry]:
        return [self._entry(key) for key in keys]

    def _entry(self, key: str) -> Entry:
        infos = self._graph.signature_def[key].inputs
        values = {
            arg: self._restored[name].value(self._source) for arg, name in self._known(key).items()
        }
        args = {ref: arg for arg, ref in self._outside[key].items()}
        inputs = {
            name: args[protos.graph_ref(info.name)] for name, info in infos.items() if info.name
        }
        return Entry(key, key, self._graphs[key], values, inputs)

    def _known(self, key: str) -> dict[str, str]:
        """Return the variable behind each argument of a signature that never changes."""
        fed = set(base.refs(self._graph.signature_def[key].inputs))
        return {
            arg: ref.node
            for arg, ref in self._outside[key].items()
            if ref.node in self._restored and ref not in self._written and ref not in fed
        }

    def _signature(self, key: str) -> Function:
        signature = self._graph.signature_def[key]
        return self._cut(key, base.refs(signature.inputs), base.refs(signature.outputs), ())

    def _is_state(self, name: str) -> bool:
        node = self._nodes[name]
        return bool(node.outputs) and not node.inputs and not node.is_pure

    def _between(self, feeds: Iterable[Ref], roots: Iterable[str]) -> set[str]:
        fed = set(feeds)

        def sources(name: str) -> Iterator[str]:
            node = self._nodes[name]
            needs = (*(ref.node for ref in node.inputs if ref not in fed), *node.after)
            return (source for source in needs if not self._is_state(source))

        return closure((name for name in roots if not self._is_state(name)), sources)

    def _cut(
        self, key: str, feeds: Sequence[Ref], fetches: Sequence[Ref], targets: Sequence[str]
    ) -> Function:
        """Return the nodes that a run needs, as a function of the feeds and the graph's state."""
        inside = self._between(feeds, [*(r.node for r in fetches if r not in feeds), *targets])
        nodes = {name: node for name, node in self._nodes.items() if name in inside}
        read = (*fetches, *(ref for node in nodes.values() for ref in node.inputs))
        names = Names(nodes)
        outside = unique((*feeds, *(ref for ref in read if ref.node not in inside)))
        self._outside[key] = {names.fresh(ref.node): ref for ref in outside}
        args = {ref: Ref(arg) for arg, ref in self._outside[key].items()}

        def rewired(node: Node) -> Node:
            inputs = tuple(args.get(ref, ref) for ref in node.inputs)
            return node.but(
                inputs=inputs, after=tuple(name for name in node.after if name in inside)
            )

        body = {
            arg.node: Node(arg.node, ARG, outputs=(self._nodes[ref.node].outputs[ref.port],))
            for ref, arg in args.items()
        } | {name: rewired(node) for name, node in nodes.items()}
        results = tuple(args.get(ref, ref) for ref in fetches)
        effects = tuple(name for name in targets if name in inside)
        graph = Function(tuple(self._outside[key]), in_order(body), results, effects)
        return self._source.library.inline(graph)

    def install(
        self,
        meta_graph: MetaGraphDef,
        library: Library,
        new: Mapping[str, Function],
        bundle: BundleAsset,
    ) -> None:
        nodes = meta_graph.graph_def.node
        compiled = self._compiled(new)
        tf1_variables.unlist(meta_graph, compiled)
        unused = self._replaced(meta_graph, list(new))
        for index in reversed(range(len(nodes))):
            if nodes[index].name in unused:
                del nodes[index]
        names = Names(node.name for node in nodes)
        for key, graph in new.items():
            self._add_copy(meta_graph, key, xla.without_marks(graph, library.add), names)
        tf1_variables.freeze(meta_graph, self._source, self._nodes, compiled)
        # A caller may keep only a signature, and no handle is bound to that.
        base.load_at_init(meta_graph, bundle, pinned=True)

    def _compiled(self, new: Mapping[str, Function]) -> set[str]:
        """Find the variables that are built into these bodies, unless they are frozen already."""
        found = set()
        for key, graph in new.items():
            known = self._known(key)
            found |= {known[arg] for arg in compiled_arguments(self._graphs[key], graph, known)}
        return {name for name in found if not tf1_variables.is_frozen(name)}

    def _add_copy(self, meta_graph: MetaGraphDef, key: str, graph: Function, names: Names) -> None:
        # Outputs are named first, so that they keep their tensor names where those are free.
        infos = meta_graph.signature_def[key].outputs
        outputs = [names.fresh(ref.node) for ref in base.refs(infos)]
        outside = self._outside[key]
        renamed = {name: names.fresh(name) for name in graph.nodes if name not in outside}

        def moved(ref: Ref) -> Ref:
            return outside[ref.node] if ref.node in outside else Ref(renamed[ref.node], ref.port)

        def controls(sources: Iterable[str]) -> tuple[str, ...]:
            return tuple(renamed[name] for name in sources if name in renamed)

        for name, new_name in renamed.items():
            node = graph.nodes[name]
            node = node.but(
                name=new_name, inputs=tuple(map(moved, node.inputs)), after=controls(node.after)
            )
            if "frame_name" in node.attr:
                frame = attrs.of_str(f"{node.get('frame_name')}/tftrt/{key}")
                node = node.but(attr={**node.attr, "frame_name": frame})
            protos.write_node(node, meta_graph.graph_def.node.add())
        for field, name, ref in zip(base.leaves(infos), outputs, graph.results, strict=True):
            output = identity(name, moved(ref), graph.spec(ref), controls(graph.effects))
            protos.write_node(output, meta_graph.graph_def.node.add())
            setattr(*field, f"{name}:0")

    def _replaced(self, converted: MetaGraphDef, keys: Sequence[str]) -> set[str]:
        """Find the nodes that only these signatures need. Frozen weights are among them."""
        graph = self._graph
        named = set(base.init_ops(graph))
        for name, collection in converted.collection_def.items():
            # The loader looks up the nodes that variables, loops and the like name.
            kind = collection_type(name)
            for item in collection.bytes_list.value:
                named.update(
                    _texts(kind.FromString(item) if kind else item.decode(errors="ignore"))
                )
            named.update(collection.node_list.value)

        copied: set[str] = set()
        for key, signature in graph.signature_def.items():
            feeds, fetches = base.refs(signature.inputs), base.refs(signature.outputs)
            named.update(ref.node for ref in (feeds if key in keys else (*feeds, *fetches)))
            if key in keys:
                copied |= self._between(feeds, (ref.node for ref in fetches if ref not in feeds))
        roots = {name.partition(":")[0] for name in named} & self._nodes.keys()
        roots |= self._nodes.keys() - copied

        def sources(name: str) -> list[str]:
            node = self._nodes[name]
            beside = node.get("_class") if "_class" in node.attr else ()
            return [
                n
                for n in (*node.needs, *(b.removeprefix("loc:@") for b in beside))
                if n in self._nodes
            ]

        return copied - closure(roots, sources)


def _texts(item: object) -> list[str]:
    """Return every string in a proto, at any depth."""
    if isinstance(item, str):
        return [item]
    if isinstance(item, Message):
        item = [value for _, value in item.ListFields()]
    elif isinstance(item, Mapping):
        item = [*item, *item.values()]
    return [text for part in item for text in _texts(part)] if isinstance(item, Iterable) else []
