"""Make up warm-up requests that run the same engines as real ones, and hold none of their values.

A server refuses to load a model whose warm-up request fails. So each made-up request is run first,
and a few kinds of values are tried until one reaches the profiles that the real request reached.
"""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from PIL import Image

from tftrt_ext.core.profiles import Shapes
from tftrt_ext.core.segments import Segment, shapes_of
from tftrt_ext.data import warmup
from tftrt_ext.data.batches import Batch, Request
from tftrt_ext.errors import warn
from tftrt_ext.evaluation.recording import Recording
from tftrt_ext.evaluation.staged import Staged
from tftrt_ext.partition.model import PartitionedModel

_MOST_SIZES = 8
"""An integer input with more values than this is no shape."""
_Profiles = set[tuple[str, int | None]]
"""Each node's name with the index of a profile, or with None where no profile fits."""


def add(model: Path, partitioned: PartitionedModel, seen: Recording) -> None:
    """Append a request for each profile to the warm-up file of the model in a folder."""
    with Staged(partitioned) as staged:
        found = [
            _stand_in(staged, real, seen) for real in seen.for_each_profile(partitioned.segments)
        ]
    if missing := found.count(None):
        warn(
            f"The warm-up file lacks {missing} of {len(found)} requests, since the model refuses "
            "made-up values or takes them to no engine, and real ones are never written. Put "
            f"requests that may ship in the source model's {warmup.FILE}."
        )
    if any(found):
        warmup.add(model, filter(None, found))


def _stand_in(staged: Staged, real: Request, seen: Recording) -> Request | None:
    reached = [
        (segment, shapes)
        for segment in staged.partitioned.segments
        for shapes, request in seen.by_node.get(segment.name, {}).items()
        if request is real
    ]
    wanted = {_profile(*each) for each in reached}
    sizes = {size for _, shapes in reached for dims in shapes for size in dims}
    best, most = None, 0
    for batch in _candidates(real.inputs, sizes | {-1}):
        found = _run(staged, real.signature, batch)
        # A request that fits no profile would cause a build or a fallback in the server.
        is_astray = any(index is None for _, index in found - wanted)
        if not is_astray and len(found & wanted) > most:
            best, most = Request(real.signature, batch), len(found & wanted)
        if most == len(wanted):
            break
    return best


def _profile(segment: Segment, shapes: Shapes) -> tuple[str, int | None]:
    fitting = (index for index, profile in enumerate(segment.profiles) if profile.fits(shapes))
    return segment.name, next(fitting, None)


def _run(staged: Staged, key: str, batch: Batch) -> _Profiles:
    """Return the profiles that a request reaches, or none if the model refuses it."""
    found: _Profiles = set()

    def record(segment: Segment, inputs: list[np.ndarray]) -> None:
        found.add(_profile(segment, shapes_of(segment, inputs)))

    try:
        staged.call(
            key, batch, {s.name: functools.partial(record, s) for s in staged.partitioned.segments}
        )
    except tf.errors.OpError:
        return set()
    return found


def _candidates(real: Batch, sizes: set[int]) -> Iterator[Batch]:
    """Yield batches of the real one's shapes, with the values that say least of it first."""
    numbers = {name: array for name, array in real.items() if array.dtype != object}
    # The profiles state these values already, so a request may repeat them.
    shapes = {
        name: array
        for name, array in numbers.items()
        if array.dtype.kind == "i" and array.size <= _MOST_SIZES and set(array.flat) <= sizes
    }
    texts = {name: array for name, array in real.items() if array.dtype == object}
    for kept, blank, fill in itertools.product(
        [{}, shapes] if shapes else [{}],
        _BLANKS if texts else _BLANKS[:1],
        _FILLS if numbers else _FILLS[:1],
    ):
        batch = {name: np.asarray(fill(array), array.dtype) for name, array in numbers.items()}
        for name, array in texts.items():
            batch[name] = np.array(list(map(blank, array.flat)), object).reshape(array.shape)
        yield batch | kept


def _mask(array: np.ndarray) -> np.ndarray:
    """Return a padding mask that keeps only the number of each row's nonzero values."""
    return np.flip(np.sort(array != 0), -1) if array.ndim else np.ones(())


def _distinct(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind in "iu":
        return np.arange(array.size).reshape(array.shape)
    return np.random.default_rng(0).random(array.shape)


_FILLS: list[Callable[[np.ndarray], np.ndarray]] = [
    lambda array: np.ones(array.shape, array.dtype),
    lambda array: np.zeros(array.shape, array.dtype),
    _mask,
    _distinct,
]


def _same_kind(data: bytes) -> bytes:
    """Make a black image of equal size, a `tf.Example` of the same features, or as many words."""
    with contextlib.suppress(OSError, ValueError, KeyError, Image.DecompressionBombError):
        image, blank = Image.open(io.BytesIO(data)), io.BytesIO()
        Image.new(image.mode, image.size).save(blank, image.format)
        return blank.getvalue()
    with contextlib.suppress(DecodeError):
        if features := tf.train.Example.FromString(data).features.feature:
            example = tf.train.Example()  # A new one, so that no unknown field is carried over.
            for name, feature in features.items():
                if kind := feature.WhichOneof("kind"):
                    values = getattr(feature, kind).value
                    new = map(_same_kind, values) if kind == "bytes_list" else [1] * len(values)
                    getattr(example.features.feature[name], kind).value.extend(new)
            return example.SerializeToString(deterministic=True)
    return b" ".join(b"a" for _ in re.finditer(rb"\S+", data))


_BLANKS: list[Callable[[bytes], bytes]] = [
    _same_kind,
    lambda data: b"a" * len(data),
    lambda data: b"1",
    lambda data: b"",
]
