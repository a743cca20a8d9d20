"""Stream segments into a bundle file, with each distinct array stored once."""

from __future__ import annotations

import hashlib
import os
import uuid
import weakref
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx_ir as ir

from tftrt_ext.bundle import derivation, plan_compression, reader, schema, weight_casts, weights
from tftrt_ext.core.conditions import OPS, RELATIONS
from tftrt_ext.core.segments import Binding, GraphVariant, Segment
from tftrt_ext.errors import InputError

_CHUNK_BYTES = 1 << 24
_SMALLEST_DERIVED_BYTES = 4096

_digests: dict[int, tuple[int, bytes]] = {}
"""The CRC and SHA-256 of living arrays, by `id`. A conversion writes the same ones many times."""


def write(
    path: str | os.PathLike[str], segments: Sequence[Segment], *, compact: bool = False
) -> reader.Bundle:
    """Write the file atomically. The same segments always give the same bytes.

    A `compact` file stores a weight as a recipe where it can, which takes time to find.
    """
    names = [segment.name for segment in segments]
    if len(set(names)) != len(names):
        raise ValueError(f"segments must have distinct names, not {names}")
    path = Path(path)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with partial.open("wb") as file:
            _write(file, segments, compact)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return reader.read(path, check_blobs=False, copy=False)


def _write(file: BinaryIO, segments: Sequence[Segment], compact: bool) -> None:
    file.write(bytes(schema.HEADER.size))
    blobs = _Blobs(file)
    arrays = _Arrays(blobs, segments, compact)
    records = [_segment(segment, blobs, arrays) for segment in segments]
    index = b"".join(_encode((blobs.records, records)))
    if len(index) > schema.MAX_INDEX_BYTES:
        raise InputError("the model has too many tensors for one bundle; convert fewer signatures")
    offset = file.tell()
    file.write(index)
    file.seek(0)
    digest = hashlib.sha256(index).digest()
    file.write(schema.HEADER.pack(schema.MAGIC, schema.VERSION, offset, len(index), digest))


class _Blobs:
    """Append arrays to the file, and number them."""

    def __init__(self, file: BinaryIO) -> None:
        self.records: list[tuple[int, int, bytes]] = []
        self._file = file
        # TensorRT refuses weights of two types at one address, so the type is part of the key.
        self._by_content: dict[tuple[bytes, np.dtype], int] = {}
        # Variants share arrays, which need not be hashed again. Holding one keeps its address.
        self._by_address: dict[tuple[Any, ...], tuple[tuple[int, bytes], np.ndarray]] = {}

    def add_bytes(self, data: bytes | memoryview) -> int:
        return self.add(np.frombuffer(data, np.uint8))

    def add(self, array: np.ndarray) -> int:
        crc, digest = self._checksums(array)
        if (key := (digest, array.dtype)) not in self._by_content:
            for chunk in _chunks(array):
                self._file.write(chunk)
            self._file.write(bytes(schema.aligned(array.nbytes) - array.nbytes))
            self._by_content[key] = len(self.records)
            self.records.append((array.nbytes, crc, digest))
        return self._by_content[key]

    def digest_of(self, array: np.ndarray) -> bytes:
        return self._checksums(array)[1]

    def holds(self, array: np.ndarray) -> bool:
        return (self.digest_of(array), array.dtype) in self._by_content

    def _checksums(self, array: np.ndarray) -> tuple[int, bytes]:
        address = (array.ctypes.data, array.shape, array.strides, array.dtype)
        if address not in self._by_address:
            self._by_address[address] = _checksums(array), array
        return self._by_address[address][0]


def _checksums(array: np.ndarray) -> tuple[int, bytes]:
    """Return the CRC and the SHA-256. The quick CRC tells whether the last hash still holds."""
    crc, key = 0, id(array)
    for chunk in _chunks(array):
        crc = zlib.crc32(chunk, crc)
    if key not in _digests:
        weakref.finalize(array, _digests.pop, key, None).atexit = False
    elif _digests[key][0] == crc:
        return _digests[key]
    hasher = hashlib.sha256()
    for chunk in _chunks(array):
        hasher.update(chunk)
    _digests[key] = crc, hasher.digest()
    return _digests[key]


class _Arrays:
    """Give each array its record, which names its own bytes or those that it follows from."""

    def __init__(self, blobs: _Blobs, segments: Sequence[Segment], compact: bool) -> None:
        self._blobs, self._compact = blobs, compact
        self._sources: dict[int, dict[int, np.ndarray]] = defaultdict(dict)
        self._recipes: dict[tuple[Any, ...], tuple[Any, ...] | None] = {}
        for segment in segments if compact else ():
            for array in (*segment.variables.values(), *segment.fallback_weights):
                self.record(np.asarray(array), is_source=True)

    def record(
        self, array: np.ndarray, value: ir.Value | None = None, *, is_source: bool = False
    ) -> tuple[Any, ...]:
        """Return an array's record. `value` is the initializer that holds it, if one does."""
        start = _dtype(array.dtype), list(array.shape)
        is_large = array.dtype == np.float32 and array.nbytes >= _SMALLEST_DERIVED_BYTES
        if self._compact and is_large and not self._blobs.holds(array):
            key = self._blobs.digest_of(array), array.shape
            if key not in self._recipes:
                self._recipes[key] = self._recipe(array, value)
            if recipe := self._recipes[key]:
                return *start, *recipe, key[0]
        blob = self._blobs.add(array)
        if is_source and is_large:
            self._sources[array.size][blob] = array
        return *start, blob, False

    def _recipe(self, array: np.ndarray, value: ir.Value | None) -> tuple[Any, ...] | None:
        found = derivation.from_sources(array, self._sources[array.size].values())
        if found is None and value is not None and (grid := _grid_of(value)):
            found = derivation.from_steps(array, *grid)
        if found is None:
            return None
        source, scales = self._blobs.add(found.source), self._blobs.add(found.scales)
        return source, True, _dtype(found.source.dtype), list(found.order), found.axis, scales


def _grid_of(value: ir.Value) -> tuple[int, np.ndarray] | None:
    """Return the axis and the scales with which a graph quantizes this initializer."""
    for node in value.consumers():
        scales = node.inputs[1] if node.op_type == "QuantizeLinear" else None
        if scales is not None and scales.const_value is not None:
            return node.attributes.get_int("axis", 1), scales.const_value.numpy()
    return None


def _chunks(array: np.ndarray) -> Iterator[memoryview]:
    """Yield the array's bytes in row-major order.

    A transposed view is copied a little at a time.
    """
    if array.flags.c_contiguous or array.nbytes <= _CHUNK_BYTES:
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    elif len(array) == 1:
        yield from _chunks(array[0])
    else:
        rows = max(1, _CHUNK_BYTES * len(array) // array.nbytes)
        for start in range(0, len(array), rows):
            yield from _chunks(array[start : start + rows])


def _encode(item: Any) -> Iterator[bytes]:
    """Encode an item: a tuple as its fields in a row, a list or a string with its length first."""
    if isinstance(item, str):
        item = item.encode()
    if isinstance(item, list | bytes):
        if len(item) > schema.MAX_COUNT:
            raise InputError(f"a bundle holds lists of at most {schema.MAX_COUNT} items")
        yield schema.INTEGER.pack(len(item))
    if isinstance(item, bytes):
        yield item
    elif isinstance(item, list | tuple):
        for part in item:
            yield from _encode(part)
    else:
        yield schema.INTEGER.pack(int(item))


def _segment(segment: Segment, blobs: _Blobs, arrays: _Arrays) -> tuple[Any, ...]:
    # The weak variant goes first, since it has the scales of rounded weights as they were chosen.
    order = sorted(segment.variants, key=lambda name: (name != "weak", name))
    variants = {name: _variant(name, segment.variants[name], blobs, arrays) for name in order}
    distinct = {id(plan.data): plan for plan in segment.plans}
    stored = {key: plan_compression.compressed(plan) for key, plan in distinct.items()}
    return (
        segment.name,
        segment.precision,
        segment.needs_int64,
        segment.live_requests,
        tuple(getattr(segment.options, name) for name, _ in schema.OPTIONS),
        list(_fields(segment)),
        [_binding(binding) for binding in segment.inputs],
        [_binding(binding) for binding in segment.outputs],
        [(OPS.index(op), a, b) for op, a, b in segment.conditions.steps],
        [(a, RELATIONS.index(how), b, origin) for a, how, b, origin in segment.conditions.checks],
        [(name, *variants[name]) for name in sorted(variants)],
        [(key, arrays.record(array)) for key, array in segment.variables.items()],
        [arrays.record(np.asarray(array)) for array in segment.fallback_weights],
        [
            tuple([list(dims) for dims in shapes] for shapes in (p.min, p.opt, p.max))
            for p in segment.profiles
        ],
        [
            (p.profile, p.index, p.target, blobs.add_bytes(stored[id(p.data)]), p.checked_on)
            for p in segment.plans
        ],
        blobs.add_bytes(segment.records.to_json().encode()),
    )


def _fields(segment: Segment) -> Iterator[tuple[str, list[int]]]:
    for name in schema.FIELDS:
        owner = segment if hasattr(Segment, name) else segment.options
        if (value := getattr(owner, name)) != getattr(type(owner), name):
            yield name, list(value) if isinstance(value, tuple) else [value]


def _binding(binding: Binding) -> tuple[Any, ...]:
    dims = [-1 if dim is None else dim for dim in binding.shape]
    return binding.name, _dtype(np.dtype(binding.dtype)), binding.is_shape, dims


def _variant(name: str, variant: GraphVariant, blobs: _Blobs, arrays: _Arrays) -> tuple[Any, ...]:
    model, owed = weight_casts.fold(name, variant.model)
    graph, tensors = weights.split(model)
    values = model.graph.initializers
    record = (
        blobs.add_bytes(graph),
        list(variant.float32_nodes),
        [
            (
                key,
                arrays.record(tensor.numpy(), values[key]),
                (True, owed[key]) if key in owed else False,
            )
            for key, tensor in tensors.items()
        ],
    )
    return (*record, list(variant.float16_nodes)) if name.startswith("typed") else record


def _dtype(dtype: np.dtype) -> int:
    code = ir.DataType.from_numpy(dtype)
    if code == ir.DataType.STRING or code.bitwidth < 8:
        raise ValueError(f"a bundle cannot hold a tensor of {dtype}")
    return code.value
