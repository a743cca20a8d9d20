"""Build what is not built yet, time the contenders, and write JSON, a table and a plot.

    python -m benchmarks.speed FOLDER [--models resnet50] [--workloads 1 128]

FOLDER keeps the models, plans and timing caches, so a second run goes on where the first stopped.
"""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.speed import results

MODELS = ("resnet50", "mobilenet_v2", "vit_b16", "bert_base")
WORKLOADS = ("1", "32", "128", "mixed")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--workloads", nargs="+", default=WORKLOADS, help="batch sizes, or mixed")
    parser.add_argument("--without", nargs="+", default=(), help="contenders to leave out")
    parser.add_argument("--small", action="store_true", help="small models, for a rehearsal")
    parser.add_argument("--optimization-level", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=4, help="builds at a time")
    parser.add_argument("--together", type=int, default=1, help="cases to load at a time")
    parser.add_argument("--profile", nargs="+", default=(), help="workloads to list kernels for")
    parser.add_argument("--seconds", type=float, default=10, help="to time one workload for")
    parser.add_argument(
        "--steps", nargs="+", choices=("build", "time", "draw"), default=("build", "time", "draw")
    )
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    file, untimed = options.folder / "results.json", set()

    if {"build", "time"} & set(options.steps):
        from benchmarks.speed import artifacts, measure
        from benchmarks.speed.cases import Case

        cases = [
            Case(
                options.folder.absolute(),
                model,
                workload,
                options.small,
                options.optimization_level,
            )
            for model in options.models
            for workload in options.workloads
        ]
        if "build" in options.steps:
            artifacts.build_all(cases, options.without, options.jobs)
        timed = cases if "time" in options.steps else []
        untimed = {(case.model, case.workload) for case in timed}
        for record in measure.run_all(
            timed, options.without, options.seconds, options.together, options.profile
        ):
            untimed.discard((record["model"], record["workload"]))
            results.store(record, file)
            print(results.listing(record), flush=True)
    if "draw" in options.steps and file.exists():
        records = json.loads(file.read_text())
        (options.folder / "table.md").write_text(results.tables(records) + "\n")
        results.plot(records, options.folder / "plot.svg")
    if untimed:
        sys.exit(f"Not timed: {', '.join(map(' at '.join, sorted(untimed)))}")
    if "draw" in options.steps and not file.exists():
        sys.exit(f"There is no {file} to draw. Run the step `time` first.")


if __name__ == "__main__":
    main()
