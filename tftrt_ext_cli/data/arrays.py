"""`.npy` and `.npz` files."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tftrt_ext.errors import InputError
from tftrt_ext_cli.data.types import Found, Specs


def read(file: Path, inputs: Specs, batch_size: int) -> Iterator[Found]:
    """A file holds one example, rows to be cut into batches, or a stack of batches."""
    arrays = _load(file)
    if len(arrays) == 1 and len(inputs) == 1:
        arrays = dict(zip(inputs, arrays.values(), strict=True))
    elif file.suffix.lower() == ".npy":
        raise InputError(
            f"{file} holds one array, but the signature takes {list(inputs)}. "
            "Save them by name, with numpy.savez."
        )
    specs = [inputs[name].shape if name in inputs else None for name in arrays]
    extra = {
        a.ndim - len(s) if s is not None else None
        for a, s in zip(arrays.values(), specs, strict=True)
    }
    lengths = {len(array) if array.ndim else None for array in arrays.values()}
    firsts = {shape[0] if shape else 0 for shape in specs}
    rows = next(iter(lengths)) if len(lengths) == 1 else None

    if extra == {-1}:
        yield None, {name: array[None] for name, array in arrays.items()}, str(file)
    elif extra == {1} and rows:
        for row in range(rows):
            yield None, {name: a[row] for name, a in arrays.items()}, f"{file}, batch {row}"
    elif extra == {0} and rows and len(firsts) == 1 and firsts != {0}:
        step = next(iter(firsts)) or batch_size
        for row in range(0, rows, step):
            where = f"{file}, from row {row}" if rows > step else str(file)
            yield None, {name: array[row : row + step] for name, array in arrays.items()}, where
    else:
        yield None, arrays, str(file)


def _load(file: Path) -> dict[str, np.ndarray]:
    try:
        loaded = np.load(file, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"": loaded}
        with loaded:
            return {name: np.asarray(loaded[name]) for name in loaded.files}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise InputError(
            f"{file} is truncated, or holds pickled objects, which are never read. "
            "Save plain arrays with numpy.save or numpy.savez."
        ) from None
