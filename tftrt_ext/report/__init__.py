"""Report what a conversion did, as data, and as text, a page and a graph made from that data."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import Any

import jinja2

from tftrt_ext.errors import InputError
from tftrt_ext.partition.model import PartitionedModel
from tftrt_ext.report.brief import brief, has_failed
from tftrt_ext.report.data import Report, describe, describe_engine, left_out
from tftrt_ext.report.diagram import graphviz
from tftrt_ext.report.page import page
from tftrt_ext.report.text import text
from tftrt_ext.savedmodel.io.parts import REPORT


def write(report: Report, model: Path) -> None:
    (model / REPORT).parent.mkdir(exist_ok=True)
    (model / REPORT).write_text(json.dumps(report, indent=1), "utf-8")


def read(model: Path) -> Report | None:
    """Read a model's report, or return None if it has none, as when saved inside another."""
    try:
        report = json.loads((model / REPORT).read_bytes())
    except FileNotFoundError:
        return None
    except (ValueError, RecursionError):
        report = None
    if not _has_form(report):
        raise _damaged(model)
    return report


def check(report: Report, model: Path) -> None:
    """Refuse a stored report that cannot be shown, which rendering it reveals."""
    try:
        text(report), page(report), list(brief(report))
    except (*_MALFORMED, ArithmeticError, RecursionError, jinja2.TemplateRuntimeError):
        raise _damaged(model) from None


_MALFORMED = (AttributeError, LookupError, TypeError, ValueError)


def _has_form(report: Any) -> bool:
    """Check the keys that commands read for more than showing them."""
    try:
        signatures = report.get("signatures", {}).values()
        sizes = (n for seen in signatures for dims in seen["shapes"].values() for n in dims or ())
        groups = report.get("left_out", ())
        return (
            isinstance(report["engines"], list)
            and all(isinstance(engine["name"], str) for engine in report["engines"])
            and all(isinstance(n, int) and n >= 0 for n in sizes)
            and all(isinstance(g["op"], str) and {"count", "reason"} <= g.keys() for g in groups)
        )
    except _MALFORMED:
        return False


def _damaged(model: Path) -> InputError:
    return InputError(f"{model / REPORT} is damaged. Delete it, or convert the model again.")


def require_complete(partitioned: PartitionedModel) -> None:
    if groups := left_out(partitioned):
        lines = (f"  {group['count']} x {group['op']}: {group['reason']}" for group in groups)
        raise InputError(
            "require_full_conversion is set, but these nodes would stay in TensorFlow:\n"
            + "\n".join(lines)
        )


def log_conversion(partitioned: PartitionedModel) -> None:
    """Log what TF-TRT's two reporting variables ask for."""
    if os.environ.get("TF_TRT_SHOW_DETAILED_REPORT", "").lower() not in ("", "0", "false"):
        for group in left_out(partitioned):
            for node in group["nodes"]:
                print(
                    f"{node} ({group['op']}) stays in TensorFlow: {group['reason']}",
                    file=sys.stderr,
                )
    if path := os.environ.get("TF_TRT_EXPORT_GRAPH_VIZ_PATH"):
        try:
            Path(path).write_text(graphviz(partitioned), "utf-8")
        except OSError as error:
            raise InputError(
                f"TF_TRT_EXPORT_GRAPH_VIZ_PATH is {path}. It cannot be written: {error.strerror}."
            ) from None
