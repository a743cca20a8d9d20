"""Make a variable whose value is compiled into an engine refuse to change, once it is loaded."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf

from tftrt_ext.errors import StateError
from tftrt_ext.graph.function import ARG, Function
from tftrt_ext.graph.tf_internals import SavedObject, UninitializedVariable, register_serializable

REGISTERED_NAME = "tftrt_ext.CompiledVariable"
"""Python's loader makes an object that carries this name with the class below."""


@register_serializable(*REGISTERED_NAME.split("."))
class CompiledVariable(UninitializedVariable):
    """Refuse to change. It can be read and saved, and restored to the value that it has."""

    @classmethod
    def _deserialize_from_proto(cls, *, object_proto: SavedObject, **_: Any) -> CompiledVariable:
        saved = object_proto.variable
        return cls(
            trainable=saved.trainable,
            shape=saved.shape,
            dtype=saved.dtype,
            name=saved.name or None,
            synchronization=tf.VariableSynchronization(saved.synchronization),
            aggregation=tf.VariableAggregation(saved.aggregation),
        )

    def _restore_from_tensors(self, restored_tensors: Mapping[str, Any]) -> Any:
        """Restore the value, unless an empty tensor says that the bundle will assign it."""
        (value,) = restored_tensors.values()
        if value.shape.num_elements() == 0 != self.shape.num_elements():
            return None
        is_set = tf.executing_eagerly() and self.is_initialized()
        if is_set and np.asarray(value).tobytes() != self.numpy().tobytes():
            self._refuse()
        return super()._restore_from_tensors(restored_tensors)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise StateError(
            f"The variable {self.name!r} is compiled into an engine, so it cannot change. Change "
            "it in the source and convert that, or save the source with a function that assigns it."
        )

    @property
    def constraint(self) -> Callable[..., NoReturn]:
        """Stop the optimizers that write through the handle. Each applies this in every step."""
        return self._refuse

    # `tf.compat.v1.scatter_update` and its kin look this up, and then write through the handle.
    _lazy_read = property(_refuse)
    assign = assign_add = assign_sub = _strided_slice_assign = batch_scatter_update = _refuse
    scatter_add = scatter_sub = scatter_mul = scatter_div = scatter_update = _refuse
    scatter_max = scatter_min = scatter_nd_max = scatter_nd_min = _refuse
    scatter_nd_add = scatter_nd_sub = scatter_nd_update = _refuse


def compiled_arguments(old: Function, new: Function, known: Collection[str]) -> set[str]:
    """Return those of the arguments with a known value that the rewriting has built in.

    That is so if a node is gone which read the argument, or something made of constants and it.
    """
    sources: dict[str, set[str]] = {name: {name} for name in known}
    found: set[str] = set()
    for node in old:
        read = set().union(*(sources.get(ref.node, ()) for ref in node.inputs))
        if node.name not in new.nodes and node.op not in ("Identity", "IdentityN"):
            found |= read
        if node.op != ARG and all(ref.node in sources for ref in node.inputs):
            sources[node.name] = read
    return found
