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
