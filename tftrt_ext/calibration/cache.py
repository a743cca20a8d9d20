"""Calibration caches: our own, in JSON, and TensorRT's text format. See docs/calibration.md."""

from __future__ import annotations

import base64
import hashlib
import io
import json
import math
import os
import re
import struct
import uuid
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from tftrt_ext.calibration import algorithms
from tftrt_ext.calibration.settings import File
from tftrt_ext.calibration.statistics import Channels, Histogram, Statistics
from tftrt_ext.errors import InputError
from tftrt_ext.profiles import Shapes
from tftrt_ext.segments import Segment

_MAGIC = "tftrt_ext calibration cache"
_VERSION = 1
_TENSORRT_HEADER = re.compile(r"TRT-\d+-\w+")
_TENSORRT_LINE = re.compile(r"(.+): ([0-9a-fA-F]{1,8})")


@dataclass
class Cache:
    """Statistics by the hash of the segment's graph."""

    statistics: dict[str, Statistics]
    algorithm: str
    budget: dict[str, Any] | None = None
    """The result of the error budget's search, so that a second build need not repeat it."""
    ranges: dict[str, dict[str, float]] = field(default_factory=dict)


@dataclass(frozen=True)
class TensorRTCache:
    ranges: Mapping[str, float]


def segment_keys(segments: Iterable[Segment]) -> list[str]:
    """The hash of each graph, and a number that tells apart segments with the same graph."""
    counts: Counter[str] = Counter()
    keys = []
    for segment in segments:
        graph = _graph_hash(segment.forms["float"].model)
        keys.append(f"{graph}-{counts[graph]}")
        counts[graph] += 1
    return keys


def _graph_hash(model: ir.Model) -> str:
    """Of the nodes, their wiring and the weights: everything that ranges depend on."""
    digest = hashlib.sha256()
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        wiring = [None if value is None else value.name for value in (*node.inputs, *node.outputs)]
        digest.update(repr((node.op_type, wiring)).encode())
        for name, attribute in sorted(node.attributes.items()):
            if attribute.type == ir.AttributeType.TENSOR:
                digest.update(attribute.as_tensor().tobytes())
            elif attribute.type in (ir.AttributeType.INT, ir.AttributeType.INTS):
                digest.update(repr((name, np.array(attribute.value, int).tolist())).encode())
            elif attribute.type in (ir.AttributeType.FLOAT, ir.AttributeType.FLOATS):
                digest.update(np.array(attribute.value, np.float32).tobytes())
            elif attribute.type == ir.AttributeType.STRING:
                digest.update(repr((name, attribute.value)).encode())
    for name, value in sorted(model.graph.initializers.items()):
        assert value.const_value is not None
        array = value.const_value.numpy()
        digest.update(repr((name, array.dtype.name, array.shape)).encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def describe(file: File) -> str:
    name = os.fspath(file) if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    return f"The calibration cache {name!r}" if isinstance(name, str) else "The calibration cache"


def read(file: File) -> Cache | TensorRTCache | None:
    """Reads the file afresh. None if it is missing or empty."""
    try:
        text = _read_text(file)
        if not text:
            return None
        if text.startswith("TRT-"):
            return _parse_tensorrt(text)
        if _MAGIC not in text[:64]:
            raise ValueError("it is neither this package's format nor TensorRT's")
        return _parse(json.loads(text))
    except OSError as error:
        raise InputError(f"{describe(file)} cannot be read: {error}") from error
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, zlib.error) as error:
        raise InputError(
            f"{describe(file)} is truncated, damaged or foreign: {error}. "
            "Delete it to calibrate again, or name another file."
        ) from error


def write(file: File, cache: Cache) -> None:
    segments = {
        graph: {
            "ranges": cache.ranges.get(graph) or algorithms.choose_ranges(seen, cache.algorithm),
            **_encode(seen),
        }
        for graph, seen in cache.statistics.items()
    }
    content = {"algorithm": cache.algorithm, "budget": cache.budget, "segments": segments}
    header = {"format": _MAGIC, "version": _VERSION, "sha256": _checksum(content)}
    _write_text(file, json.dumps(header | content) + "\n")


def merge_calibration_caches(sources: Iterable[File], destination: File) -> None:
    """Combine the caches of runs over parts of a data set, as if one run had seen it all."""
    if isinstance(sources, str | os.PathLike):
        raise InputError(f"sources must be a list of caches, not the one path {sources!r}.")
    merged: Cache | None = None
    for source in sources:
        cache = _read_ours(source)
        if merged is None:
            merged = Cache(cache.statistics, cache.algorithm)
            continue
        if cache.statistics.keys() != merged.statistics.keys():
            raise InputError(
                f"{describe(source)} was made for another graph than the first cache. "
                "Merge only caches of one model, converted with the same options."
            )
        for graph, seen in cache.statistics.items():
            merged.statistics[graph].merge(seen)
    if merged is None:
        raise InputError("There are no caches to merge. Give at least one.")
    write(destination, merged)


def write_tensorrt_calibration_cache(source: File, destination: File) -> None:
    """Write the ranges of one of our caches in TensorRT's text format."""
    ranges: dict[str, float] = {}
    for part in _read_ours(source).ranges.values():
        for name, limit in part.items():
            ranges[name] = max(limit, ranges.get(name, 0.0))
    lines = [f"{name}: {struct.pack('>f', limit / 127).hex()}\n" for name, limit in ranges.items()]
    _write_text(destination, "TRT-8600-EntropyCalibration2\n" + "".join(lines))


def _read_ours(file: File) -> Cache:
    cache = read(file)
    if cache is None:
        raise InputError(f"{describe(file)} is missing or empty. build() writes it.")
    if not isinstance(cache, Cache):
        raise InputError(
            f"{describe(file)} is in TensorRT's format, which holds no statistics. "
            "Use a cache that build() wrote."
        )
    return cache


def _read_text(file: File) -> str:
    if isinstance(file, str | os.PathLike):
        try:
            return Path(file).read_bytes().decode()
        except FileNotFoundError:
            return ""
    if not getattr(file, "readable", lambda: True)():
        return ""
    if getattr(file, "seekable", lambda: False)():
        file.seek(0)
        content = file.read()
    else:
        # A pipe gives its content once, and a build reads the cache several times.
        content = file.read() or getattr(file, "_tftrt_content", "")
        file._tftrt_content = content  # type: ignore[attr-defined]
    return content if isinstance(content, str) else content.decode()


def _write_text(file: File, text: str) -> None:
    """Atomically, if it is a path."""
    if isinstance(file, str | os.PathLike):
        path = Path(file).resolve()
        if path.exists() and not path.stat().st_mode & 0o222:
            raise PermissionError(f"{path} is read-only")
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
        try:
            partial.write_bytes(text.encode())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        return
    if not hasattr(file, "write"):
        raise io.UnsupportedOperation("not writable")
    if getattr(file, "seekable", lambda: False)():
        file.seek(0)
        file.truncate()
    try:
        file.write(text.encode())
    except TypeError:
        file.write(text)
    file.flush()


def _parse_tensorrt(text: str) -> TensorRTCache:
    header, *lines = text.splitlines()
    if not _TENSORRT_HEADER.fullmatch(header.strip()):
        raise ValueError("its first line is not TRT-<version>-<calibrator>")
    ranges = {}
    for number, line in enumerate(lines, 2):
        if not line.strip():
            continue
        match = _TENSORRT_LINE.fullmatch(line.rstrip())
        # TensorRT drops leading zeros, so a short number is a zero or has been cut.
        if match is None or (len(match[2]) < 8 and int(match[2], 16)):
            raise ValueError(f"line {number} is not 'name: 8 hexadecimal digits'")
        (scale,) = struct.unpack(">f", int(match[2], 16).to_bytes(4, "big"))
        if not 0 <= scale < math.inf:
            raise ValueError(f"the scale on line {number} is {scale}")
        ranges[match[1]] = scale * 127 or 1.0
    return TensorRTCache(ranges)


def _checksum(content: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _pack(array: np.ndarray, dtype: str) -> str:
    return base64.b64encode(zlib.compress(array.astype(dtype).tobytes())).decode()


def _unpack(text: str, dtype: str) -> np.ndarray:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), dtype)


def _encode(seen: Statistics) -> dict[str, Any]:
    return {
        "shapes": list(seen.shapes.items()),
        "peaks": seen.peaks,
        "coarseness": seen.coarseness,
        "groups": [
            [key, {name: [h.first, _pack(h.counts, "<i8"), h.peak] for name, h in group.items()}]
            for key, group in seen.groups.items()
        ],
        "channels": {
            name: [c.count, *(_pack(part, "<f8") for part in (c.peak, c.total, c.squares))]
            for name, c in seen.channels.items()
        },
    }


def _parse(document: dict[str, Any]) -> Cache:
    if document["version"] != _VERSION:
        raise ValueError(f"it has version {document['version']}, and this release reads {_VERSION}")
    content = {key: document[key] for key in ("algorithm", "budget", "segments")}
    if _checksum(content) != document["sha256"]:
        raise ValueError("its checksum does not match")
    segments = document["segments"]
    return Cache(
        {graph: _decode(entry) for graph, entry in segments.items()},
        document["algorithm"],
        document["budget"],
        {graph: entry["ranges"] for graph, entry in segments.items()},
    )


def _decode(entry: dict[str, Any]) -> Statistics:
    def shapes(lists: list[list[int]]) -> Shapes:
        return tuple(tuple(dims) for dims in lists)

    return Statistics(
        Counter({shapes(key): count for key, count in entry["shapes"]}),
        entry["peaks"],
        {
            shapes(key): {
                name: Histogram(first, _unpack(counts, "<i8"), peak)
                for name, (first, counts, peak) in group.items()
            }
            for key, group in entry["groups"]
        },
        {
            name: Channels(count, *(_unpack(part, "<f8") for part in parts))
            for name, (count, *parts) in entry["channels"].items()
        },
        entry["coarseness"],
    )
