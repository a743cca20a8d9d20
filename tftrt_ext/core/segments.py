"""Hold an engine node's stored content as plain values. Each stage returns a fuller copy."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tftrt_ext.core.conditions import Conditions
from tftrt_ext.core.graph import Shape
from tftrt_ext.core.profiles import Profile, Shapes
from tftrt_ext.core.records import Records

if TYPE_CHECKING:  # It takes seconds to import, which serving a model need not spend.
    import onnx_ir as ir

PRECISIONS = ("FP32", "FP16", "BF16", "INT8", "FP8")
GUARD = "tftrt_guard"
"""The name of the guard's output. It is one float, of 1 or more if the others can be trusted."""

TextInputs = tuple[int, ...]
"""This names the inputs whose padding may be cut or added to, since no output depends on it.

It holds the largest value that the mask may have, the mask's index among the inputs, and those of
the other inputs that are as long. It is empty where there is no such proof.
"""


@dataclass(frozen=True)
class Binding:
    """Describe an input or output of a segment, under its name in every graph variant."""

    name: str
    dtype: str
    shape: Shape
    is_shape: bool = False
    """An input whose values decide shapes: an integer tensor of a fixed size, read on the host."""

    @classmethod
    def of(cls, value: ir.Value) -> Binding:
        assert value.dtype is not None
        shape = tuple(dim if isinstance(dim, int) else None for dim in value.shape or ())
        return cls(str(value.name), value.dtype.numpy().name, shape)


@dataclass(frozen=True)
class GraphVariant:
    """Hold one ONNX graph of a segment. A segment's graph variants share their weights."""

    model: ir.Model
    float32_nodes: tuple[str, ...] = ()
    """Nodes and inputs that a weakly typed builder must keep in FP32, whatever the precision."""
    float16_nodes: tuple[str, ...] = ()
    """Nodes that it must compute in FP16. Only the variant "typed" lists any."""


@dataclass(frozen=True)
class Plan:
    """Hold a serialized engine."""

    profile: int
    """An index into the segment's profiles."""
    target: str
    """What can load it: the backend, its version and the GPU architecture."""
    data: bytes | memoryview
    index: int = 0
    """That profile's number inside the data. Above 0, the data is also an earlier plan's."""
    checked_on: str = ""
    """The machine on which it passed a check. On any other, it must first prove itself."""


@dataclass(frozen=True)
class EngineOptions:
    """Say how a segment's engines are built, at conversion and at run time alike."""

    allow_build_at_runtime: bool = True
    maximum_cached_engines: int = 1
    batch_only: bool = False
    """A profile made at run time covers every smaller batch too, as without dynamic shapes."""
    workspace_bytes: int = 0
    """0 leaves the limit to TensorRT."""
    optimization_level: int = 3
    hardware_compatible: bool = False
    version_compatible: bool = False
    tf32: bool = False
    """FP32 convolutions and MatMuls may round their operands to 10 bits."""
    pads_batch: bool = False
    """Axis 0 of every input and output is one batch of independent rows, and there is no shape
    input. So a request may run, padded, on an exact profile of more rows."""
    padding_percent: int = 0
    """An exact profile of up to this many percent more rows is preferred to a range."""
    shares_weights: bool = False
    """The saved profiles are built as one engine, where the backend then keeps its weights once."""
    grows_profiles: bool = False
    """A profile made at run time reaches beyond its request, and may replace a narrower one."""
    build_in_background: bool = False
    """The original ops answer while an engine builds, in Python too."""
    same_compute_capability: bool = False
    """Plans suit every GPU model of the builder's compute capability."""
    overflow_guard: bool = True
    """The original ops answer a request that overflows, or whose NaN an engine could lose."""
    refittable: bool = False
    """The saved plans can take other weights. From TensorRT 10 on, they get theirs as they load."""


@dataclass(frozen=True)
class Segment:
    name: str
    """The engine node's name in `stats()`. It is the same at every stage of a conversion."""
    inputs: tuple[Binding, ...]
    """The shape inputs come last."""
    outputs: tuple[Binding, ...]
    variants: Mapping[str, GraphVariant]
    """"float" is the graph as lowered, and is always there. Below FP32 there are also "strong",
    for strongly typed builders, and "weak", in FP32 with Q/DQ, for TensorRT 8.6. docs/precision.md
    says who takes "attention" and "typed"."""
    precision: str = "FP32"
    """The graph variants now have this precision: FP32, FP16, BF16, INT8 or FP8."""
    needs_int64: bool = False
    """A 32-bit engine could give wrong outputs, even for inputs that fit in 32 bits."""
    conditions: Conditions = Conditions()  # noqa: RUF009
    """The graph variants are right only for the shapes that meet these."""
    text_inputs: TextInputs = ()
    text_outputs: tuple[int, ...] = ()
    """These outputs have the texts' length as their axis 1. So padding is only ever added."""
    waits_for_host: bool = False
    """A layer's size depends on values, so the engine cannot be recorded as a CUDA graph."""
    has_guard: bool = False
    """Every variant but "float" has `GUARD` as one more output. "strong" and "weak" are there."""
    fallback_weights: tuple[np.ndarray, ...] = ()
    """The constants of the original ops, as TensorFlow lays them out."""
    variables: Mapping[str, np.ndarray] = field(default_factory=dict)
    """In a saved model, the first segment holds the variables that left the checkpoint, by key."""
    profiles: tuple[Profile, ...] = ()
    plans: tuple[Plan, ...] = ()
    options: EngineOptions = EngineOptions()
    live_requests: int = 0
    """How many requests to calibrate on before the node switches to INT8. 0 for none."""
    records: Records = field(default_factory=Records)
    forerunner: Segment | None = field(default=None, repr=False, compare=False)
    """This segment of an earlier conversion had other weights, and its choices are followed."""
    remake: Callable[..., Mapping[str, GraphVariant]] | None = field(
        default=None, repr=False, compare=False
    )
    """During a conversion, this makes the variants again, with the nodes `imprecise` in FP32."""

    def profile_for(self, shapes: Shapes) -> int | None:
        """Return the index of the first profile that takes a request, if one does."""
        fitting = (index for index, profile in enumerate(self.profiles) if profile.fits(shapes))
        return next(fitting, None) if self.conditions.hold(shapes) else None

    def with_records(self, **found: Any) -> Segment:
        return replace(self, records=replace(self.records, **found))


def shapes_of(segment: Segment, inputs: Sequence[np.ndarray]) -> Shapes:
    return tuple(
        tuple(np.ravel(array).tolist()) if binding.is_shape else tuple(np.shape(array))
        for binding, array in zip(segment.inputs, inputs, strict=True)
    )


def feed(segment: Segment, inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    return {b.name: np.asarray(array) for b, array in zip(segment.inputs, inputs, strict=True)}
