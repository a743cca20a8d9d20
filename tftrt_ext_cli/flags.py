"""Declare the arguments and flags that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

ModelArgument = Annotated[Path, Argument(metavar="MODEL", help="A SavedModel's folder.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Verbose = Annotated[bool, Option("--verbose", help="Print the whole report.")]
Html = Annotated[Path | None, Option(help="Also write the report to this file, as a web page.")]
Tags = Annotated[
    list[str] | None,
    Option(
        "--tag",
        metavar="TAG",
        help="The graph's tags, if there are several graphs: serve,gpu.",
        callback=lambda given: [tag for text in given or () for tag in text.split(",")],
    ),
]
Imports = Annotated[
    list[str] | None,
    Option(
        "--import",
        metavar="NAME",
        help="A module, .py file or .so file with the model's custom ops, or with rules. "
        "May repeat.",
    ),
]
SignaturesFlag = Annotated[
    list[str] | None, Option("--signature", metavar="KEY", help="Only this one. May repeat.")
]
DataFlag = Annotated[
    list[Path] | None,
    Option(
        help="A .npy, .npz, .csv, .parquet or .txt file, a folder of those or of images, TF "
        "Serving's warm-up file, or REST request bodies as JSON or JSON Lines. May repeat."
    ),
]
ShapesFlag = Annotated[
    list[str] | None,
    Option(
        "--shape",
        metavar="NAME=1x64..32x512",
        help="An input's shape or range of shapes, in place of data's. May repeat.",
    ),
]
GraphInputs = Annotated[
    list[str] | None,
    Option(metavar="TENSOR", help="An input of a frozen graph. May repeat."),
]
GraphOutputs = Annotated[
    list[str] | None,
    Option(metavar="TENSOR", help="An output of a frozen graph. May repeat."),
]
BatchSize = Annotated[int, Option(min=1, help="The most rows or images in a batch of --data.")]
ImageScale = Annotated[
    str | None, Option(help="What pixels become: 0..255, 0..1, -1..1, imagenet or caffe.")
]
ImageSize = Annotated[str | None, Option(metavar="HxW", help="Resize images to this.")]
Tolerance = Annotated[
    float | None,
    Option(
        min=0,
        help="The largest error that passes. [default: the model's --max-error, or else a cosine "
        "distance of 0.01 for INT8, 1e-4 for FP16 and 1e-6 for FP32]",
    ),
]
Metrics = Annotated[
    list[str] | None,
    Option(
        "--error-metric",
        metavar="[OUTPUT=]NAME",
        help="cosine, top1, kl, recall or boxes, or none to leave an output out. May repeat.",
    ),
]
Quantile = Annotated[
    float | None, Option(help="Bound this quantile of the examples' errors, such as 0.95.")
]
Original = Annotated[
    Path | None,
    Option(metavar="SRC", help="The source model. [default: the ops that MODEL stores]"),
]
ServedName = Annotated[
    str | None, Option(help="The model's name on the server. [default: its folder's]")
]
BackendFlag = Annotated[
    str | None,
    Option(help="Build plans with tensorrt-native, tensorrt, tensorrt-rtx or onnxruntime."),
]
TimingCache = Annotated[
    Path | None, Option(help="A file that keeps TensorRT's timings between builds.")
]
LEVEL = "TensorRT's effort, from 0 (quickest build) to 5."
