"""Declare the commands and their flags. Each imports the library only once it runs."""

from __future__ import annotations

import signal
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from tftrt_ext_cli import console
from tftrt_ext_cli.flags import (
    LEVEL,
    BackendFlag,
    BatchSize,
    DataFlag,
    GraphInputs,
    GraphOutputs,
    Html,
    ImageScale,
    ImageSize,
    Imports,
    Json,
    Metrics,
    ModelArgument,
    Original,
    Quantile,
    ServedName,
    ShapesFlag,
    SignaturesFlag,
    Tags,
    TimingCache,
    Tolerance,
    Verbose,
)
from tftrt_ext_cli.help import example

app = typer.Typer(
    help="Run TensorFlow SavedModels on TensorRT.",
    epilog=example(
        "convert model model_trt --data data.npz    # anywhere",
        "rebuild model_trt                          # on the server",
        "verify model_trt --data data.npz --server localhost:8501",
    )["epilog"],
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(is_asked_for: bool) -> None:
    if is_asked_for:
        print("tftrt-ext", metadata.version("tftrt-ext"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Declare the flags that stand before a command."""


@app.command(
    **example(
        "convert model model_trt --data data.npz",
        "convert model model_trt --precision int8 --data photos --image-scale 0..1",
    )
)
def convert(
    context: typer.Context,
    source: Annotated[
        Path, Argument(metavar="SRC", help="A SavedModel, a .keras or .h5 file, or a frozen .pb.")
    ],
    destination: Annotated[Path, Argument(metavar="DST", help="The folder to write.")],
    precision: Annotated[
        str, Option(help="fp32, fp16, bf16, int8, fp8, or auto for the fastest.")
    ] = "fp16",
    like: Annotated[
        Path | None,
        Option(metavar="OLD", help="Follow this earlier conversion of the same architecture."),
    ] = None,
    data: DataFlag = None,
    shape: ShapesFlag = None,
    batch_size: BatchSize = 32,
    image_scale: ImageScale = None,
    image_size: ImageSize = None,
    tag: Tags = None,
    signature: SignaturesFlag = None,
    drop_other_signatures: Annotated[
        bool,
        Option("--drop-other-signatures", help="Drop them, and what writes the weights."),
    ] = False,
    fix: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUE", help="Make an input a constant. May repeat."),
    ] = None,
    graph_input: GraphInputs = None,
    graph_output: GraphOutputs = None,
    min_work_share: Annotated[
        float, Option(help="Fail if engines do less of the multiply-adds, such as 0.9.")
    ] = 0.0,
    strategy: Annotated[
        str,
        Option(help="Auto, Range, Optimal, Range+Optimal, ImplicitBatchModeCompatible or Traffic."),
    ] = "Auto",
    dynamic_shape: Annotated[
        bool, Option(help="Let more than the batch vary in an engine.")
    ] = True,
    max_profiles: Annotated[int, Option(help="The most engines for one node.")] = 8,
    minimum_segment_size: Annotated[
        int, Option(help="The fewest ops worth an engine. If given, it alone decides.")
    ] = 3,
    maximum_cached_engines: Annotated[int, Option(help="The most engines built at run time.")] = 1,
    build_at_runtime: Annotated[bool, Option(help="Build engines for new shapes.")] = True,
    build_in_background: Annotated[
        bool, Option("--build-in-background", help="TensorFlow answers during those builds.")
    ] = False,
    calibration: Annotated[bool, Option(help="Off: take ranges from the graph's own ops.")] = True,
    algorithm: Annotated[str | None, Option(help="minmax, percentile, entropy or mse.")] = None,
    calibration_cache: Annotated[
        Path | None, Option(help="Read ranges here, or write them.")
    ] = None,
    live_calibration_requests: Annotated[int, Option(help="Calibrate on the first requests.")] = 0,
    max_error: Annotated[
        float | None,
        Option(help="The budget for INT8, or inf for none. [default: verify's limits]"),
    ] = None,
    error_metric: Metrics = None,
    error_quantile: Quantile = None,
    keep_float: Annotated[
        list[str] | None,
        Option(
            metavar="PATTERN",
            help="Node names or an op type to leave in float. May repeat. "
            "With 'none', INT8 quantizes even the first layers.",
        ),
    ] = None,
    keep_in_tensorflow: Annotated[
        list[str] | None,
        Option(metavar="PATTERN", help="Node names or an op type to leave out. May repeat."),
    ] = None,
    require_full_conversion: Annotated[
        bool, Option("--require-full-conversion", help="Fail if any op stays out.")
    ] = False,
    never_slower: Annotated[
        bool,
        Option(
            "--never-slower/--keep-slower",
            show_default=False,
            help="Keep only the engines that beat their ops. [default: with a GPU and --data]",
        ),
    ] = False,
    backend: BackendFlag = None,
    optimization_level: Annotated[int, Option(help=LEVEL)] = 3,
    workspace_bytes: Annotated[int, Option(help="The builder's scratch limit; 0 for none.")] = 0,
    timing_cache: TimingCache = None,
    hardware_compatible: Annotated[
        bool, Option("--hardware-compatible", help="Plans for Ampere and later.")
    ] = False,
    same_compute_capability: Annotated[
        bool, Option("--same-compute-capability", help="Plans for this GPU's sibling models.")
    ] = False,
    version_compatible: Annotated[
        bool, Option("--version-compatible", help="Plans for later minor versions too.")
    ] = False,
    refittable: Annotated[
        bool, Option("--refittable", help="Plans that a later --like refits with new weights.")
    ] = False,
    tf32: Annotated[
        bool | None, Option(help="TF32 in FP32 MatMuls. By default, as TensorFlow has it.")
    ] = None,
    overflow_guard: Annotated[
        bool, Option(help="Have the original ops answer a request that overflows.")
    ] = True,
    plans: Annotated[bool, Option(help="Store the built plans.")] = True,
    warmup: Annotated[bool, Option("--warmup", help="Write TF Serving's warm-up file.")] = False,
    measure: Annotated[bool, Option(help="Verify and time the result.")] = True,
    time: Annotated[bool, Option("--time", help="Time it even on the CPU backend.")] = False,
    tolerance: Tolerance = None,
    force: Annotated[bool, Option("--force", help="Replace the model at DST.")] = False,
    html: Html = None,
    imports: Imports = None,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Convert a model, verify it, time it and report."""
    flags = dict(locals())
    defaults = {
        name
        for name in flags
        if getattr(context.get_parameter_source(name), "name", "") == "DEFAULT"
    }
    with console.user_errors(imports):
        from tftrt_ext_cli import commands
        from tftrt_ext_cli.data import Inputs

        inputs = Inputs(data or (), shape or (), batch_size, image_scale, image_size)
        limits = commands.limits_of(tolerance, error_metric, error_quantile, max_error)
        output = commands.Output(destination, force, plans, warmup, measure, time, limits)
        described, folder = commands.convert(source, output, inputs, flags, defaults, html)
        step = commands.next_step(described, folder, inputs)
        commands.show(described, html, as_json, verbose=verbose, next_step=step)


@app.command(**example("inspect model"))
def inspect(
    model: ModelArgument,
    tag: Tags = None,
    signature: SignaturesFlag = None,
    graph_input: GraphInputs = None,
    graph_output: GraphOutputs = None,
    html: Html = None,
    server_gpu: Annotated[
        str | None,
        Option(metavar="'NVIDIA L4, 8.9'", help="Only say whether the plans fit this GPU."),
    ] = None,
    server_tensorrt: Annotated[
        str | None, Option(help="That server's TensorRT. [default: that of serving/Dockerfile]")
    ] = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Say what would be converted, or what a converted model holds."""
    with console.user_errors(imports):
        from tftrt_ext.tools import server_fit
        from tftrt_ext_cli import commands

        if server_gpu or server_tensorrt:
            found = server_fit.judge(model, server_gpu, server_tensorrt)
            console.result(found, server_fit.lines(found), as_json=as_json, passed=found["fits"])
            return
        described = commands.inspect(model, tag, signature, html, graph_input, graph_output)
        commands.show(described, html, as_json, verbose=True, judge=False)


@app.command(**example("verify model_trt --data new.npz --server localhost:8501"))
def verify(
    model: ModelArgument,
    original: Original = None,
    server: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Check a running TF Serving or Triton, by its HTTP port."),
    ] = None,
    name: ServedName = None,
    data: DataFlag = None,
    shape: ShapesFlag = None,
    batch_size: BatchSize = 32,
    image_scale: ImageScale = None,
    image_size: ImageSize = None,
    tag: Tags = None,
    signature: SignaturesFlag = None,
    tolerance: Tolerance = None,
    error_metric: Metrics = None,
    error_quantile: Quantile = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Compare the engines with the original. Exits with 1 on a fallback or a large error."""
    with console.user_errors(imports):
        from tftrt_ext.report.text import accuracy_lines
        from tftrt_ext_cli import commands
        from tftrt_ext_cli.data import Inputs

        inputs = Inputs(data or (), shape or (), batch_size, image_scale, image_size)
        limits = commands.limits_of(tolerance, error_metric, error_quantile)
        found = commands.verify(model, original, tag, signature, inputs, limits, server, name)
        console.result(found, accuracy_lines(found), as_json=as_json, passed=found["passed"])


@app.command(**example("bench model_trt --shape images=8x224x224x3"))
def bench(
    model: ModelArgument,
    original: Original = None,
    data: DataFlag = None,
    shape: ShapesFlag = None,
    batch_size: BatchSize = 32,
    image_scale: ImageScale = None,
    image_size: ImageSize = None,
    tag: Tags = None,
    signature: SignaturesFlag = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Time a converted model before and after, on this machine."""
    with console.user_errors(imports):
        from tftrt_ext.report.text import speed_lines
        from tftrt_ext_cli import commands
        from tftrt_ext_cli.data import Inputs

        inputs = Inputs(data or (), shape or (), batch_size, image_scale, image_size)
        found = commands.bench(model, original, tag, signature, inputs)
        passed = not any(row["problem"] for row in found["requests"])
        console.result(found, speed_lines(found), as_json=as_json, passed=passed)


@app.command(**example("rebuild model_trt"))
def rebuild(
    model: ModelArgument,
    data: DataFlag = None,
    shape: ShapesFlag = None,
    batch_size: BatchSize = 32,
    image_scale: ImageScale = None,
    image_size: ImageSize = None,
    tag: Tags = None,
    signature: SignaturesFlag = None,
    imports: Imports = None,
    backend: BackendFlag = None,
    optimization_level: Annotated[int | None, Option(min=0, max=5, help=LEVEL)] = None,
    timing_cache: TimingCache = None,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Make plans for this GPU, in place. --data and --shape add profiles for new shapes."""
    with console.user_errors(imports):
        from tftrt_ext.tools import rebuilding
        from tftrt_ext_cli import commands
        from tftrt_ext_cli.data import Inputs

        inputs = Inputs(data or (), shape or (), batch_size, image_scale, image_size)
        missed = commands.missed_shapes(model, tag, signature, inputs) if data or shape else {}
        report = rebuilding.rebuild(model, backend, optimization_level, timing_cache, missed)
        step = commands.next_step(report, model, inputs)
        commands.show(report, None, as_json, verbose=verbose, next_step=step)


@app.command(**example("export model_trt repository --to triton"))
def export(
    model: ModelArgument,
    destination: Annotated[
        Path, Argument(metavar="OUT", help="The file, or Triton's model repository.")
    ],
    to: Annotated[str, Option(help="onnx, plan or triton.")],
    signature: Annotated[
        str | None, Option(metavar="KEY", help="[default: serving_default, or the only one]")
    ] = None,
    tag: Tags = None,
    backend: BackendFlag = None,
    name: ServedName = None,
    triton_backend: Annotated[
        str | None, Option(help="tensorrt or python. [default: tensorrt where it can]")
    ] = None,
    batch_requests: Annotated[
        bool,
        Option("--batch-requests", help="Let Triton batch. You vouch that rows are independent."),
    ] = False,
    force: Annotated[
        bool, Option("--force", help="Replace the file, or add a version to the repository.")
    ] = False,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Write an ONNX file, a TensorRT plan, or a repository for Triton."""
    with console.user_errors(imports):
        from tftrt_ext.export import export_model

        found = export_model(
            model,
            destination,
            to,
            signature=signature,
            tags=tag,
            backend=backend,
            name=name,
            triton_backend=triton_backend,
            batch_requests=batch_requests,
            force=force,
        )
        console.note(", for ".join(filter(None, [f"Wrote {found['path']}", found["target"]])))
        for note in found["notes"]:
            console.note(f"note: {note}")
        console.result(found, found["commands"], as_json=as_json)


@app.command(**example("doctor --self-test"))
def doctor(
    self_test: Annotated[
        bool, Option("--self-test", help="Also convert and check a few graphs in each precision.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Check TensorFlow, CUDA, TensorRT and the GPU. Each mismatch comes with its fix."""
    from tftrt_ext_cli import diagnosis

    found = diagnosis.examine()
    lines, passed = list(diagnosis.lines(found)), not found["problems"]
    if self_test and found["backend"]:
        from tftrt_ext_cli import self_test as tests

        found["self_test"] = rows = tests.run()
        lines += tests.lines(rows)
        passed &= all(row["result"] != "FAILED" for row in rows)
    console.result(found, lines, as_json=as_json, passed=passed)


def run(arguments: Sequence[str]) -> int:
    """Run a command, and return its exit status."""
    # Typer does not export this class, and takes it from Click in some versions only.
    usage_error: Any = typer.BadParameter.__base__
    try:
        return app(list(arguments) or ["--help"], "tftrt-ext", standalone_mode=False) or 0
    except usage_error as error:
        command = error.ctx.command_path if error.ctx else "tftrt-ext"
        console.note(f"error: {error.format_message()}\nSee: {command} --help")
        return console.MISTAKE
    except typer.Abort:  # Ctrl-C, in older versions.
        return 128 + signal.SIGINT


def _interrupt_again(unraisable: Any) -> None:
    """Repeat a Ctrl-C that landed in a destructor, where Python can only ignore it."""
    if unraisable.exc_type is KeyboardInterrupt:
        signal.setitimer(signal.ITIMER_REAL, 0.001)
    else:
        sys.__unraisablehook__(unraisable)


def main() -> None:
    sys.unraisablehook = _interrupt_again
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    # So that `kill` also removes what is half written.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(run(sys.argv[1:]))
