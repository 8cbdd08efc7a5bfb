"""Says how the winner did on fresh seeds, beside the untuned settings."""

import math
from collections.abc import Sequence

from fastrl._base.values import shown_return
from fastrl.statistics import improvement, interval, iqm
from fastrl.tuning.trials import Result

SIGNIFICANCE = 0.05


def summary(results: Sequence[Result]) -> str:
    """Of the runs of one set of settings."""
    scores = [result.score for result in results if result.state == "complete"]
    if not scores:
        return "every run failed"
    text = shown_return(iqm(scores))
    if len(scores) > 1:
        low, high = interval(scores)
        text += f" (95% interval {shown_return(low)} to {shown_return(high)})"
    failed = len(results) - len(scores)
    return f"{text}, without {failed} of {len(results)} runs that failed" if failed else text


def verdict(winner: Sequence[Result], untuned: Sequence[Result]) -> str:
    """By a two-sided Mann-Whitney test, since a bootstrap of a few runs claims too much. A failure ranks last."""
    from scipy import stats  # Not above: it would slow the start of every command.

    ranks = stats.rankdata([each.score if each.state == "complete" else -math.inf for each in (*winner, *untuned)])
    ours, theirs = ranks[: len(winner)], ranks[len(winner) :]
    chance = improvement(ours, theirs)
    odds = f"its run beats an untuned one with probability {chance:.2f}"
    # The test's other method is only an approximation, which overstates the evidence of a few tied scores.
    p_value = stats.mannwhitneyu(ours, theirs, method="exact").pvalue
    if p_value < SIGNIFICANCE:
        word = "better" if chance > 0.5 else "worse"
        return f"The winner is {word} than the untuned settings: {odds} (p = {p_value:.2g})."
    if chance <= 0.5:
        return f"The winner did no better than the untuned settings: {odds}."
    return f"The winner's lead may be luck: {odds} (p = {p_value:.2g}). More --check-seeds would tell."
