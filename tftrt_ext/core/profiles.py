"""Shapes seen at an engine node's inputs -> optimization profiles."""

from __future__ import annotations

from dataclasses import dataclass

Shapes = tuple[tuple[int, ...], ...]
"""One entry for each input of a node: its dimensions, or for a shape input its values."""


@dataclass(frozen=True)
class Profile:
    """The shapes that one engine accepts, and those that it is tuned for."""

    min: Shapes
    opt: Shapes
    max: Shapes

    @classmethod
    def exact(cls, shapes: Shapes) -> Profile:
        return cls(shapes, shapes, shapes)

    def fits(self, shapes: Shapes) -> bool:
        return all(
            len(dims) == len(low)
            and all(a <= b <= c for a, b, c in zip(low, dims, high, strict=True))
            for low, dims, high in zip(self.min, shapes, self.max, strict=True)
        )

    def __str__(self) -> str:
        def dims(low: tuple[int, ...], high: tuple[int, ...]) -> str:
            spans = (str(a) if a == b else f"{a}..{b}" for a, b in zip(low, high, strict=True))
            return f"[{', '.join(spans)}]"

        return " ".join(map(dims, self.min, self.max))
