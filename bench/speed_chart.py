"""Draws the results of peers.py."""

import statistics

from matplotlib.figure import Figure

AHEAD, BEHIND = "#2a78b8", "#c8452f"


def draw(comparisons, path):
    """A bar for each workload, against its fastest peer."""
    closest = {}
    for each in sorted(comparisons, key=lambda each: -each.ratio):
        closest[each.workload] = each
    rows = sorted(closest.values(), key=lambda each: each.ratio)
    figure = Figure(figsize=(8, 1.2 + 0.3 * len(rows)), dpi=120, layout="constrained")
    axes = figure.subplots()
    for y, row in enumerate(rows):
        axes.barh(y, row.ratio - 1, left=1, height=0.65, color=AHEAD if row.ratio >= 1 else BEHIND)
        axes.plot([min(row.ratios), max(row.ratios)], [y, y], color="black", linewidth=1)
        figure_text = f"{row.ratio:.{2 if row.ratio < 2 else 1 if row.ratio < 20 else 0}f}x {row.peer_title}"
        axes.annotate(figure_text, (max(*row.ratios, 1), y), (5, 0), textcoords="offset points", va="center")
    axes.set_xscale("log")
    axes.set_xticks([0.5, 1, 2, 5, 10, 20, 50, 100], ["0.5", "1", "2", "5", "10", "20", "50", "100"])
    axes.minorticks_off()
    axes.set_xlim(min(0.8, 0.9 * min(min(row.ratios) for row in rows)), 10 * statistics.median(rows[-1].ratios))
    axes.set_yticks(range(len(rows)), [row.workload for row in rows])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("fastrl's speed over that of the fastest peer (median, and range of rounds)")
    figure.savefig(path)
