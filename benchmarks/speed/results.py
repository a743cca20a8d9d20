"""The results as a table and a plot. A contender with a problem gets no figure and no ratio."""

_COLUMNS = (
    "Model",
    "Batch",
    "Contender",
    "Median, ms",
    "99th percentile",
    "Queued, ms",
    "Speed-up, waited",
    "Speed-up, queued",
    "Over the ceiling, waited",
    "Over the ceiling, queued",
)


def ratio(rows, upper, lower, figure):
    if any(name not in rows or rows[name]["problem"] for name in (upper, lower)):
        return None
    return rows[upper][figure] / rows[lower][figure]


def table(records):
    lines = [_COLUMNS, ["---"] * len(_COLUMNS)]
    for record in records:
        rows = record["contenders"]
        for name, row in rows.items():
            if row["problem"]:
                cells = [row["problem"].replace("|", "/")]
            else:
                cells = [f"{row[figure]:.3g}" for figure in ("median_ms", "p99_ms", "queued_ms")]
                for pair in (("original", name), (name, "ceiling")) if name != "trivial" else ():
                    ratios = (ratio(rows, *pair, figure) for figure in ("median_ms", "queued_ms"))
                    cells += ["" if value is None else f"{value:.2f}" for value in ratios]
            line = [record["model"], record["workload"], name, *cells]
            lines.append(line + [""] * (len(_COLUMNS) - len(line)))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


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
            k: v for k, v in record["contenders"].items() if not v["problem"] and k != "trivial"
        }
        colours = ["#3f8f1f" if name.startswith("ours") else "#999999" for name in rows]
        bars = axes.barh(list(rows), [row["median_ms"] for row in rows.values()], color=colours)
        axes.bar_label(bars, fmt="%.3g", padding=2)
        axes.set_title(f"{record['model']}, batch {record['workload']}: median ms", fontsize=10)
        axes.invert_yaxis()
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    figure.tight_layout()
    figure.savefig(path, metadata={"Date": None})
