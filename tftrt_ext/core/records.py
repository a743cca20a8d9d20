"""Record what the stages find out about a segment.

A bundle stores it as JSON, which only Python reads. The field names are that JSON's keys. Give a
new field a default, so that older bundles still load.
"""

from __future__ import annotations

import dataclasses
import json
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

TENSORFLOW, XLA = "TensorFlow", "XLA"
"""The original ops as they are, and compiled. An engine goes by its precision."""


@dataclass(frozen=True)
class Origin:
    model: str
    """The hash of the user's graph and weights."""
    places: tuple[tuple[str, ...], ...]
    """Each is a signature, then the node and the body's index for each level of control flow."""


@dataclass(frozen=True)
class LiveSettings:
    precision: str
    algorithm: str
    keep_float: tuple[str, ...]


@dataclass(frozen=True)
class Sketch:
    """Hold a tensor's magnitudes, in equal bins from zero to the peak."""

    peak: float
    counts: tuple[int, ...]


@dataclass(frozen=True)
class LayerOutcome:
    name: str
    tf_node: str
    op: str
    multiply_adds: int | None
    quantized: bool
    reason: str | None


@dataclass(frozen=True)
class Evidence:
    """Record what a budget asked, and the worst output's figures that its verdict rests on."""

    metrics: Mapping[str, str]
    """Each metric stands under its output's name, or under "*"."""
    quantile: float | None
    output: str
    worst: float
    examples: int
    examples_needed: int


@dataclass(frozen=True)
class BudgetResult:
    """Record the whole model's search. A layer goes by its segment's name and its own."""

    max_error: float
    metric: str
    initial_error: float
    error: float
    met: bool
    moved: tuple[tuple[str, str], ...]
    sensitivity: tuple[tuple[str, str, float], ...]
    batches: int
    trials: int
    held_out: bool
    evidence: Evidence | None = None
    """The results of the first release lack this."""
    is_default: bool = False
    """The user gave no `max_error`, so this is the limit of `verify` for that metric."""


@dataclass(frozen=True)
class TaskResult:
    """Record an output's score on the user's labels, before and after conversion."""

    signature: str
    output: str
    measure: str
    before: float
    after: float
    examples: int
    held_out: bool


@dataclass(frozen=True)
class Entrant:
    name: str
    ms: float | None = None
    """A call takes this long over the data's mix of shapes. It is None if it did not run."""
    error: float | None = None
    """The model's outputs have this error, with every other node on its original ops."""
    note: str | None = None
    """Why it could not win, whatever its time."""


@dataclass(frozen=True)
class Race:
    node: str
    entrants: tuple[Entrant, ...]
    """TensorFlow is first. Then come the most exact, unless a precision was asked for."""
    winner: str = TENSORFLOW

    def entrant(self, name: str) -> Entrant:
        return next(entrant for entrant in self.entrants if entrant.name == name)


@dataclass(frozen=True)
class Timing:
    engine_ms: float
    original_ms: float


@dataclass(frozen=True)
class PlanContents:
    profile: int
    float32_share: float | None
    """This share of its layers' weights is in FP32. It is None where nothing shows it."""
    read_from: str | None
    fuses_attention: bool | None
    """It is None where there is no attention."""


@dataclass(frozen=True)
class PlanCheck:
    profile: int
    distance: float
    """The cosine distance of its worst output from the stored graph's, on one request."""
    is_made_up: bool


@dataclass(frozen=True)
class Records:
    """Hold what the stages found."""

    origin: Origin | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    """A later conversion that is `like` this one takes these arguments of the converter."""
    meeting_axes: tuple[tuple[tuple[int, ...], ...], ...] = ()
    """Pairs of (input, axis) that the graph broadcasts against each other, or needs to be equal."""
    has_independent_rows: bool = False
    source_precision: str | None = None
    """The source computed in this precision, so its outputs are no more exact than that."""
    growing: tuple[str, ...] = ()
    """These TensorFlow nodes read a tensor that grows with the length of a loop."""
    live: LiveSettings | None = None
    algorithm: str | None = None
    calibrated_on: str | None = None
    """This is "CPU" or "GPU" if the build read data, and None if it had only a cache."""
    ranges: Mapping[str, float] = field(default_factory=dict)
    """These are from before equalization, smoothing, widening and shared scales."""
    histograms: Mapping[str, Sketch] = field(default_factory=dict)
    layers: tuple[LayerOutcome, ...] = ()
    multiply_adds: int = 0
    quantized_multiply_adds: int = 0
    equalized: tuple[str, ...] = ()
    smoothed: tuple[str, ...] = ()
    budget: BudgetResult | None = None
    tasks: tuple[TaskResult, ...] = ()
    timing: Timing | None = None
    plan_contents: tuple[PlanContents, ...] = ()
    plan_checks: tuple[PlanCheck, ...] = ()
    was_refitted: bool = False
    """Its plans are those of an earlier conversion, with new weights."""
    build_errors: tuple[str, ...] = ()

    def to_json(self) -> str:
        stated = {key: value for key, value in dataclasses.asdict(self).items() if value}
        if self.budget and not self.budget.evidence:
            del stated["budget"]["evidence"]
        if self.budget and not self.budget.is_default:
            del stated["budget"]["is_default"]
        return json.dumps(stated, default=lambda number: number.tolist())


def parse(kind: Any, value: Any) -> Any:
    """Convert a JSON value to the annotated type, skipping keys of later releases."""
    if kind is Any:
        return value
    inner = typing.get_args(kind)
    if value is not None and isinstance(kind, types.UnionType):
        return parse(inner[0], value)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        return kind(**{k: parse(hints[k], v) for k, v in dict(value).items() if k in hints})
    if isinstance(value, dict):
        return {key: parse(inner[1], item) for key, item in value.items()}
    return tuple(parse(inner[0], item) for item in value) if isinstance(value, list) else value
