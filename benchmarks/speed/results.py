"""The results as tables and a plot. A contender with a problem gets no figure and no ratio."""

import json

_RATIOS = (
    ("original", "ours"),
    ("xla", "ours"),
    ("ours-fp16", "ours-int8"),
    ("ours-fp16", "ceiling"),
    ("ours-fp16 C++", "ceiling"),
)


def store(record, file):
    """Add a case's record to the file, in place of an earlier one."""
    earlier = json.loads(file.read_text()) if file.exists() else []
    by_case = {(r["model"], r["workload"]): r for r in (*earlier, record)}
    file.write_text(json.dumps(list(by_case.values()), indent=1))


def _has_figures(rows, name):
    return name in rows and not rows[name]["problem"]


def ratio(rows, upper, lower, figure):
    if not (_has_figures(rows, upper) and _has_figures(rows, lower)):
        return None
    return rows[upper][figure] / rows[lower][figure]


def listing(record):
    """One case, a line for each contender."""
    lines = [f"{record['model']}, batch {record['workload']}: median, 99th percentile, queued, ms"]
    for name, row in record["contenders"].items():
        figures = (f"{row[figure]:8.3f}" for figure in ("median_ms", "p99_ms", "queued_ms"))
        lines.append(f"  {name:24}{row['problem'] or ' '.join(figures)}")
    return "\n".join(lines)


def tables(records):
    """In Markdown: each model's times, the ratios, and each contender's problem."""
    problems = [
        f"- {record['model']}, batch {record['workload']}, {name}: {row['problem']}"
        for record in records
        for name, row in record["contenders"].items()
        if row["problem"]
    ]
    parts = [
        "Milliseconds: the median of waited calls, their 99th percentile, and each queued call.",
        *map(_times, _by_model(records)),
        'Ratios of time: waited, then queued. "Ours" is our fastest contender from Python.',
        _table(["Model", "Batch", *map(" / ".join, _RATIOS)], map(_ratios, records)),
    ]
    return "\n\n".join([*parts, "\n".join(problems)] if problems else parts)


def _by_model(records):
    models = dict.fromkeys(record["model"] for record in records)
    return [[record for record in records if record["model"] == model] for model in models]


def _title(record):
    return f"Batch {record['workload']}, level {record['setting']['optimization_level']}"


def _times(records):
    """Of one model, with a column for each workload."""

    def cell(row):
        if not row or row["problem"]:
            return "-" if row else ""
        return f"{row['median_ms']:.3g} ({row['p99_ms']:.3g}), {row['queued_ms']:.3g}"

    names = dict.fromkeys(name for record in records for name in record["contenders"])
    lines = [
        [name, *(cell(record["contenders"].get(name)) for record in records)]
        for name in sorted(names, key=lambda name: name.startswith("trivial"))
    ]
    return _table([records[0]["model"], *map(_title, records)], lines)


def _ratios(record):
    rows = record["contenders"]
    ours = [name for name in rows if name.startswith("ours") and "C++" not in name]
    if usable := [rows[name] for name in ours if _has_figures(rows, name)]:
        rows = rows | {"ours": min(usable, key=lambda row: row["median_ms"])}
    cells = [record["model"], record["workload"]]
    for pair in _RATIOS:
        both = [ratio(rows, *pair, figure) for figure in ("median_ms", "queued_ms")]
        cells.append("-" if None in both else f"{both[0]:.2f}, {both[1]:.2f}")
    return cells


def _table(columns, lines):
    return "\n".join(
        f"| {' | '.join(line)} |" for line in (columns, ["---"] * len(columns), *lines)
    )


def plot(records, path):
    import matplotlib.pyplot as plt

    columns = min(len(records), 2)
    count = -(-len(records) // columns)
    plt.rcParams["svg.fonttype"] = "none"
    figure, grid = plt.subplots(count, columns, figsize=(5 * columns, 2.4 * count), squeeze=False)
    for axes in grid.flat[len(records) :]:
        axes.remove()
    for axes, record in zip(grid.flat, records, strict=False):
        rows = {
            name: row
            for name, row in record["contenders"].items()
            if not row["problem"] and not name.startswith("trivial")
        }
        colours = ["#3f8f1f" if name.startswith("ours") else "#999999" for name in rows]
        bars = axes.barh(list(rows), [row["median_ms"] for row in rows.values()], color=colours)
        axes.bar_label(bars, fmt="%.3g", padding=2)
        axes.set_title(f"{record['model']}, {_title(record).lower()}: median ms", fontsize=10)
        axes.invert_yaxis()
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    figure.tight_layout()
    figure.savefig(path, metadata={"Date": None})
