"""Time the libraries' models, converted with the command line's defaults, beside their peers.

    python -m benchmarks.speed FOLDER [--cases hf_bert hf_bert:mixed] [--torch-python PYTHON]

Several cases get ready side by side. When one is ready, all other work is paused and its
contenders take turns. FOLDER then gets results.json and table.md.
It exits with 1 if a contender got no figure.
"""

import argparse
import asyncio
import dataclasses
import shlex
import signal
import sys
from pathlib import Path

from benchmarks import library
from benchmarks.speed import cases, measure, preparing, results
from benchmarks.speed.processes import say


def parse(arguments):
    parser = argparse.ArgumentParser(
        "python -m benchmarks.speed",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument

    def add_cases(flag, text, default=()):
        add(flag, nargs="*", choices=cases.NAMES, default=default, metavar="CASE", help=text)

    add("folder", type=Path)
    add("--work", type=Path, help="keeps models and logs for the next run [FOLDER/work]")
    models = ", ".join(cases.MODELS)
    add_cases(
        "--cases",
        f"MODEL[:smallest|:largest|:mixed], of {models}",
        cases.SHORT_LIST,
    )
    add_cases("--fp32", "also convert these to FP32")
    add_cases("--int8", "also convert these to INT8 [hf_bert:largest]", ("hf_bert:largest",))
    add_cases("--cpp", "also call these from C++")
    add(
        "--torch-python",
        metavar="COMMAND",
        help="a Python with torch, torchvision, timm and transformers",
    )
    add(
        "--flags", type=shlex.split, default=[], help="more for convert: --flags='--strategy Range'"
    )
    add("--jobs", type=int, default=4, help="cases at a time, each of up to 15 GB [4]")
    add("--deadline", type=float, metavar="SECONDS", help="stop building, and time what is ready")
    add("--rounds", type=int, default=3, help="turns of each contender [3]")
    add("--profile", action="store_true", help="write kernels.json too; needs CUPTI")
    add("--layers", type=int, default=library.FULL.layers, help="of a transformer [12]")
    add("--small", action="store_true", help="tiny models and batches, for a rehearsal")
    return parser.parse_args(arguments)


async def run(options):
    """Gives this run's records."""
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    work = (options.work or options.folder / "work").absolute()
    for folder in (options.folder, work):
        folder.mkdir(parents=True, exist_ok=True)
    names = dict.fromkeys(options.cases)
    chosen = [cases.Case(name, str(work), options.layers, options.small) for name in names]
    preparation, records = preparing.Preparation(options), {}

    async def take(case):
        async with preparation.ready(case) as contenders:
            record = records[case.name] = await _record(case, contenders, options.rounds)
            stored = results.store(options.folder / "results.json", case.name, record)
            (options.folder / "table.md").write_text(results.tables(stored))
            if options.profile:  # Last, since CUPTI leaves a process slower.
                found = {key: await measure.profiles(contenders, key) for key in case.workloads()}
                results.store(options.folder / "kernels.json", case.name, found)

    try:
        await asyncio.gather(*map(take, chosen))
    finally:
        await preparation.close()
    return {name: records[name] for name in names}


async def _record(case, contenders, rounds):
    workloads = {}
    for key in case.workloads():
        gives_tokens = case.model == library.GENERATOR
        rows = workloads[key] = await measure.race(contenders, key, rounds, gives_tokens)
        times = ", ".join(f"{name} {row.get('waited_ms', '-')}" for name, row in rows.items())
        say(f"{case.name} {key}, waited ms: {times}")
    ready = {name: c for name, c in contenders.items() if not isinstance(c, str)}
    conversions = {name: preparing.conversion(case, name) for name in contenders}
    return {
        "workloads": workloads,
        "size": dataclasses.asdict(case.size),
        "setting": {key: value for c in ready.values() for key, value in c.facts.items()},
        "ready_seconds": {name: c.ready_seconds for name, c in ready.items()},
        "conversions": {name: found for name, found in conversions.items() if found},
    }


def main(arguments=None):
    records = asyncio.run(run(parse(arguments)))
    say("Done\n")
    print(results.tables(records))
    return 1 if results.problems(records) else 0


if __name__ == "__main__":
    sys.exit(main())
