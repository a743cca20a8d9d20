"""Progress bars. They go to standard error, and only when that is a terminal."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def bar(
    items: Iterable[Any] | None, description: str, *, total: int | None = None, unit: str = "batch"
) -> tqdm:
    """Iterate over the result, or give no items and call its `update()`, in a `with` block."""
    terminal = sys.stderr is not None and sys.stderr.isatty()
    return tqdm(
        items,
        desc=description,
        total=total,
        unit=unit,
        file=sys.stderr,
        disable=not terminal,
        leave=False,
        dynamic_ncols=True,
    )
