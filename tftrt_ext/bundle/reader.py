"""Read a bundle file into segments, whose arrays are read-only views of a mapping."""

from __future__ import annotations

import hashlib
import json
import mmap
import os
import shutil
import struct
import tempfile
import warnings
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir
from google.protobuf.message import DecodeError

from tftrt_ext.bundle import plan_compression, schema, weight_casts, weights
from tftrt_ext.bundle.derivation import Derivation
from tftrt_ext.core.conditions import OPS, RELATIONS, Check, Conditions, Operation
from tftrt_ext.core.profiles import Profile, Shapes
from tftrt_ext.core.records import Records, parse
from tftrt_ext.core.segments import Binding, EngineOptions, GraphVariant, Plan, Segment
from tftrt_ext.errors import NO_ROOM, InputError, TftrtWarning, writing_to

_T = TypeVar("_T")


@dataclass(frozen=True, eq=False)
class Bundle:
    path: Path
    digest: str
    segments: tuple[Segment, ...] = field(repr=False)

    @property
    def keys(self) -> dict[str, str]:
        """Map each segment's name to the key by which a graph node finds that segment."""
        return {s.name: f"{self.digest}:{i}" for i, s in enumerate(self.segments)}


def read(path: str | os.PathLike[str], *, check_blobs: bool = True, copy: bool = True) -> Bundle:
    """Map and check the file. A damaged plan is left out, since it can be built again.

    Truncating a mapped file kills the process, so a private copy is mapped. Only a file that
    nobody else can write to needs no `copy`.
    """
    path = Path(path).absolute()
    try:
        mapped = _map(path, copy=copy)
        parser = _Parser(path, memoryview(mapped), check_blobs)
        mapped.madvise(mmap.MADV_DONTNEED)  # The checksums touched weights that few callers read.
        return Bundle(path, parser.digest, parser.segments())
    except InputError:
        raise
    except OSError as error:
        if error.errno in NO_ROOM:
            raise
        raise InputError(
            f"cannot read the bundle {path}: {error.strerror}. Copy the whole model folder again."
        ) from error
    except (ValueError, TypeError, struct.error, DecodeError) as error:
        raise InputError(
            f"the bundle {path} is damaged: {error}. Copy the model again, or convert it again."
        ) from error


def _map(path: Path, *, copy: bool) -> mmap.mmap:
    with path.open("rb") as file:
        if not copy:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        with writing_to(tempfile.gettempdir()), tempfile.TemporaryFile(prefix="tftrt-") as private:
            shutil.copyfileobj(file, private)
            private.flush()
            return mmap.mmap(private.fileno(), 0, access=mmap.ACCESS_READ)


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


class _Parser:
    def __init__(self, path: Path, data: memoryview, check_blobs: bool) -> None:
        _require(len(data) >= schema.HEADER.size, "it is shorter than its header")
        magic, version, offset, size, digest = schema.HEADER.unpack_from(data)
        _require(magic == schema.MAGIC and version > 0, "it does not start as a bundle does")
        if version > schema.VERSION:
            raise InputError(
                f"the bundle {path} has format version {version}, and this tftrt_ext reads up to "
                f"version {schema.VERSION}. Upgrade tftrt_ext."
            )
        _require(offset + size == len(data), "its length is not the one in its header")
        _require(size <= schema.MAX_INDEX_BYTES, "its index is over the size limit")
        _require(hashlib.sha256(data[offset:]).digest() == digest, "its index fails its checksum")
        self.digest: str = digest.hex()
        self._path, self._data, self._at, self._version = path, data, offset, version
        self._plans: dict[int, memoryview] = {}

        self._derived: dict[tuple[Any, ...], np.ndarray] = {}
        self._blobs: list[memoryview | None] = []
        start = schema.HEADER.size
        for length, crc, _ in self._list(lambda: (self._int(), self._int(), self._bytes())):
            end = schema.aligned(start + length)
            _require(length >= 0 and end <= offset, "a blob lies outside the file")
            blob = data[start : start + length]
            _require(not any(data[start + length : end]), "its padding is not zero")
            self._blobs.append(blob if not check_blobs or zlib.crc32(blob) == crc else None)
            start = end
        _require(start == offset, "its blobs do not end at its index")

    def segments(self) -> tuple[Segment, ...]:
        segments = self._list(self._segment)
        _require(self._at == len(self._data), "its index has bytes left over")
        return segments

    def _int(self) -> int:
        (value,) = schema.INTEGER.unpack_from(self._data, self._at)
        self._at += schema.INTEGER.size
        return value

    def _count(self) -> int:
        count = self._int()
        limit = min(schema.MAX_COUNT, len(self._data) - self._at)
        _require(0 <= count <= limit, "a count is out of range")
        return count

    def _list(self, item: Callable[[], _T]) -> tuple[_T, ...]:
        return tuple(item() for _ in range(self._count()))

    def _bytes(self) -> bytes:
        size = self._count()
        self._at += size
        return bytes(self._data[self._at - size : self._at])

    def _str(self) -> str:
        return self._bytes().decode()

    def _blob_if_intact(self) -> memoryview | None:
        number = self._int()
        _require(0 <= number < len(self._blobs), "a blob's number is out of range")
        return self._blobs[number]

    def _blob(self) -> memoryview:
        blob = self._blob_if_intact()
        if blob is None:
            raise ValueError("a blob fails its checksum")
        return blob

    def _segment(self) -> Segment:
        name, precision, needs_int64, live = self._str(), self._str(), self._int(), self._int()
        stored = schema.OPTIONS[: schema.OPTION_COUNTS[self._version]]
        options: dict[str, Any] = {key: kind(self._int()) for key, kind in stored}
        fields = dict(self._list(self._field)) if self._version >= 3 else {}
        options |= {key: fields.pop(key) for key in list(fields) if hasattr(EngineOptions, key)}
        return Segment(
            **fields,
            name=name,
            precision=precision,
            needs_int64=bool(needs_int64),
            live_requests=live,
            options=EngineOptions(**options),
            inputs=self._list(self._binding),
            outputs=self._list(self._binding),
            conditions=self._conditions() if self._version >= 2 else Conditions(),
            variants=dict(self._list(self._variant)),
            variables=dict(self._list(self._named_array)) if self._version >= 3 else {},
            fallback_weights=self._list(self._array),
            profiles=self._list(lambda: Profile(self._shapes(), self._shapes(), self._shapes())),
            plans=tuple(plan for plan in self._list(self._plan) if plan is not None),
            records=parse(Records, json.loads(bytes(self._blob()))),
        )

    def _field(self) -> tuple[str, Any]:
        name, values = self._str(), self._list(self._int)
        _require(name in schema.FIELDS, f"a segment has the unknown field {name!r}")
        default = getattr(Segment if hasattr(Segment, name) else EngineOptions, name)
        _require(isinstance(default, tuple) or len(values) == 1, f"{name} is not one number")
        return name, values if isinstance(default, tuple) else type(default)(values[0])

    def _binding(self) -> Binding:
        name, dtype, is_shape = self._str(), ir.DataType(self._int()).numpy(), bool(self._int())
        shape = tuple(None if dim < 0 else dim for dim in self._list(self._int))
        return Binding(name, dtype.name, shape, is_shape)

    def _one_of(self, choices: tuple[_T, ...]) -> _T:
        number = self._int()
        _require(0 <= number < len(choices), "a number is out of range")
        return choices[number]

    def _conditions(self) -> Conditions:
        return Conditions(
            self._list(lambda: Operation(self._one_of(OPS), self._int(), self._int())),
            self._list(
                lambda: Check(self._int(), self._one_of(RELATIONS), self._int(), self._str())
            ),
        )

    def _variant(self) -> tuple[str, GraphVariant]:
        kind = self._str()
        graph, float32_nodes = bytes(self._blob()), self._list(self._str)
        entries = self._list(lambda: (*self._named_array(), self._rounded_to()))
        arrays = {name: array for name, array, _ in entries}
        model = ir.serde.deserialize_model(weights.declare(graph, arrays))
        for name, array in arrays.items():
            model.graph.initializers[name].const_value = ir.Tensor(array, name=name)
        weight_casts.restore(model, {name: to for name, _, to in entries if to})
        float16_nodes = self._list(self._str) if kind.startswith("typed") else ()
        return kind, GraphVariant(model, float32_nodes, float16_nodes)

    def _rounded_to(self) -> ir.DataType | None:
        return ir.DataType(self._int()) if self._version >= 3 and self._int() else None

    def _named_array(self) -> tuple[str, np.ndarray]:
        return self._str(), self._array()

    def _array(self) -> np.ndarray:
        dtype, dims, blob = self._dtype(), self._list(self._int), self._blob()
        if self._version < 3 or not self._int():
            return np.frombuffer(blob, dtype).reshape(dims)
        stored, order, axis = self._dtype(), self._list(self._int), self._int()
        scales = np.frombuffer(self._blob(), np.float32)
        _require(
            sorted(order) == list(range(len(dims))) and axis in order and len(scales) == dims[axis],
            "a derivation does not fit its weight",
        )
        key = self._bytes(), dims
        if key not in self._derived:
            source = np.frombuffer(blob, stored).reshape([dims[at] for at in np.argsort(order)])
            self._derived[key] = Derivation(source, order, axis, scales).apply()
        return self._derived[key]

    def _dtype(self) -> np.dtype:
        return ir.DataType(self._int()).numpy()

    def _shapes(self) -> Shapes:
        return self._list(lambda: self._list(self._int))

    def _plan(self) -> Plan | None:
        profile, index = self._int(), self._int() if self._version >= 2 else 0
        target, data = self._str(), self._blob_if_intact()
        checked_on = self._str() if self._version >= 3 else ""
        if data is None:
            message = f"a plan in {self._path} fails its checksum, and will be built again"
            warnings.warn(message, TftrtWarning, stacklevel=2)
            return None
        if id(data) not in self._plans:  # Profiles that share a plan must get one object.
            self._plans[id(data)] = plan_compression.expanded(data)
        return Plan(profile, target, self._plans[id(data)], index, checked_on)
