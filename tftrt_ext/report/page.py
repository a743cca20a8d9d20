"""The report as one HTML page that loads nothing else."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from importlib import resources

import jinja2

from tftrt_ext.report.data import Report
from tftrt_ext.report.text import (
    accuracy_lines,
    budget,
    count,
    gain,
    plans,
    share,
    size,
    speed_lines,
    tensors,
    tuning,
)


def page(report: Report) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    helpers = (accuracy_lines, budget, gain, plans, share, size, speed_lines, tensors, tuning, bars)
    environment.filters |= {helper.__name__: helper for helper in helpers} | {"counted": count}
    template = resources.files("tftrt_ext.report").joinpath("page.html").read_text("utf-8")
    return environment.from_string(template).render(report=report)


def bars(activation: Mapping[str, Sequence[int]]) -> str:
    """An SVG path of a histogram in a unit square, on a log scale, where the rare values show."""
    heights = [math.log1p(number) for number in activation["counts"]]
    top, step = max(heights) or 1, 1 / len(heights)
    return "M0 1" + "".join(f"V{1 - height / top:.2f}h{step:.4f}" for height in heights) + "V1Z"
