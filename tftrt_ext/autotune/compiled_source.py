"""Race each signature that XLA compiled against its source, whole.

Engines divide its one program. That can cost more than they gain, though each wins its own race:
a decoder's loop then returns to TensorFlow in every step.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence

import tensorflow as tf

from tftrt_ext.autotune.race import MOST_XLA_SHAPES
from tftrt_ext.core.records import TENSORFLOW, Entrant, Race
from tftrt_ext.data.batches import Batch
from tftrt_ext.evaluation import timing
from tftrt_ext.evaluation.comparison import Runner
from tftrt_ext.evaluation.recording import Recording, shapes_in
from tftrt_ext.evaluation.staged import Staged
from tftrt_ext.graph import xla
from tftrt_ext.partition.model import PartitionedModel, without_signatures

_CONVERTED = "Converted"


def keep_winners(
    partitioned: PartitionedModel, recordings: Sequence[Recording]
) -> PartitionedModel:
    """Keep each signature converted unless it is timed, and is slower than its source."""
    traffic = {key: found for key in _divided(partitioned) if (found := _traffic(key, recordings))}
    if not traffic:
        return partitioned
    unchanged = without_signatures(partitioned, dict.fromkeys(partitioned.signatures, ""))
    with Staged(unchanged) as source, Staged(partitioned) as converted:
        models = source, converted
        races = {key: race for key in traffic if (race := _race(key, traffic[key], models))}
    reasons = {
        key: f"XLA compiles the source's signature, which took {race.entrant(TENSORFLOW).ms:.3g} "
        f"ms, against {race.entrant(_CONVERTED).ms:.3g} ms once converted"
        for key, race in races.items()
        if race.winner == TENSORFLOW
    }
    kept = without_signatures(partitioned, reasons)
    dropped = {s.name for s in partitioned.segments} - {s.name for s in kept.segments}
    # The report would present the winner of an undone race as what runs.
    earlier = (race for race in partitioned.races if kept.changes and race.node not in dropped)
    return dataclasses.replace(kept, races=(*earlier, *races.values()))


def _divided(partitioned: PartitionedModel) -> list[str]:
    marked = {
        function.signature
        for function in partitioned.walk()
        if (function.placements or function.compiled)
        and any(xla.MARK in node.attr for node in function.analysis.graph.nodes.values())
    }
    return [key for key in partitioned.signatures if key in marked]


def _traffic(key: str, recordings: Sequence[Recording]) -> list[tuple[Batch, float]]:
    """Return a request of each shape, with its share, unless the source would keep compiling."""
    for recording in recordings:
        counts = Counter(
            {shapes: n for shapes, n in recording.requests.items() if shapes[0] == key}
        )
        if counts:
            batches = (batch for fed, batch in recording.sample if fed == key)
            shares = [(x, counts[shapes_in(key, x)] / counts.total()) for x in batches]
            return shares if len(counts) <= MOST_XLA_SHAPES else []
    return []


def _race(
    key: str, traffic: Sequence[tuple[Batch, float]], models: Sequence[Staged]
) -> Race | None:
    def side(model: Staged) -> Runner:
        return lambda key, tensors: model.function(key)(**tensors)

    times = dict.fromkeys((TENSORFLOW, _CONVERTED), 0.0)
    for batch, share in traffic:
        try:
            timed = timing.milliseconds(list(map(side, models)), key, batch)
        except tf.errors.OpError:  # XLA may lack a kernel on this device.
            return None
        for name, ms in zip(times, timed, strict=True):
            times[name] += share * ms
    entrants = tuple(Entrant(name, ms) for name, ms in times.items())
    return Race(f"the signature {key!r}", entrants, min(times, key=times.__getitem__))
