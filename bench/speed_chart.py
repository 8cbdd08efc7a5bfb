"""Draws the results of peers.py."""

from matplotlib.figure import Figure
from matplotlib.patches import Patch

PEER_COLOUR = "#2a78b8"
RELEASE_COLOUR = "#b0b7bf"
BAR_HEIGHT = 0.4
TICKS = [0.5, 1, 2, 5, 10, 20, 50, 100, 200]


def closest_by_workload(comparisons):
    """The last one stays, which has the lowest ratio."""
    return {each.workload: each for each in sorted(comparisons, key=lambda each: -each.ratio)}


def draw_bar(axes, y, comparison, colour):
    ratio = comparison.ratio
    axes.barh(y, ratio - 1, left=1, height=BAR_HEIGHT, color=colour)
    axes.plot([min(comparison.ratios), max(comparison.ratios)], [y, y], color="black", linewidth=1)
    decimals = 2 if ratio < 2 else 1 if ratio < 20 else 0
    label = f"{ratio:.{decimals}f}x {comparison.rival.title}"
    axes.annotate(label, (max(*comparison.ratios, 1), y), (5, 0), textcoords="offset points", va="center", fontsize=8)


def draw(comparisons, path):
    """Two bars for each workload: against its fastest peer, and against the release."""
    peers = closest_by_workload(each for each in comparisons if each.rival.name != "release")
    release = closest_by_workload(each for each in comparisons if each.rival.name == "release")
    leading = release | peers
    workloads = sorted(leading, key=lambda name: (name in peers, leading[name].ratio))
    figure = Figure(figsize=(8, 1.4 + 0.36 * len(workloads)), dpi=120, layout="constrained")
    axes = figure.subplots()
    for y, name in enumerate(workloads):
        shift = BAR_HEIGHT / 2 if name in peers and name in release else 0
        if name in peers:
            draw_bar(axes, y + shift, peers[name], PEER_COLOUR)
        if name in release:
            draw_bar(axes, y - shift, release[name], RELEASE_COLOUR)
    ratios = [ratio for each in (*peers.values(), *release.values()) for ratio in each.ratios]
    axes.set_xscale("log")
    axes.set_xticks(TICKS, [f"{tick:g}" for tick in TICKS])
    axes.minorticks_off()
    axes.set_xlim(min(0.8, 0.9 * min(ratios)), 6 * max(ratios))
    axes.set_yticks(range(len(workloads)), workloads)
    axes.set_ylim(-0.7, len(workloads) - 0.3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("fastrl's speed over the other side's (median, and range of rounds)")
    keys = [Patch(color=PEER_COLOUR, label="The fastest peer"), Patch(color=RELEASE_COLOUR, label="The first release")]
    axes.legend(handles=keys, loc="lower right", frameon=False)
    figure.savefig(path)
