"""Runs each method's own idea switched on and off, on a small task where it should matter. Prints a Markdown table.

    python -m bench.ideas [NAME ...]

Both arms get the same seeds. The gain has a 95% Student's t interval over the seeds' differences, and the exit status
is 1 unless every interval lies above 0. A name may be cut short, as in "tenpo".

For a cost, an error or a distance, the gain is the amount saved. The settings were chosen on other seeds than 0 to 4.
All rows together take about 5 minutes.
"""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import scipy.stats

from bench.ideas import diversity, generalisation, hapg, imitation, off_policy, tenpo
from bench.ideas.idea import timed
from fastrl._base.threads import thread_count

IDEAS = {
    name: idea
    for family in (hapg, tenpo, generalisation, off_policy, imitation, diversity)
    for name, idea in family.IDEAS.items()
}


def gain_interval(on, off):
    gains = np.subtract(on, off)
    margin = scipy.stats.t.ppf(0.975, len(gains) - 1) * scipy.stats.sem(gains)
    return gains.mean(), gains.mean() - margin, gains.mean() + margin


def print_row(name, on, off):
    """Returns whether the idea gains."""
    idea = IDEAS[name]
    gain, low, high = gain_interval(off, on) if idea.lower_is_better else gain_interval(on, off)
    interval = f"{gain:.3g} ({low:.3g} to {high:.3g})" + ("" if low > 0 else ", **not shown**")
    print(
        f"| `{name}` | {idea.off_means} | {idea.score} | {np.mean(on):.3g} | {np.mean(off):.3g} | {interval} |",
        flush=True,
    )
    return low > 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(IDEAS))
    parser.add_argument("--first-seed", type=int, default=0, help="reported figures use 0; tune on 10 to 99")
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    for start in options.names:
        if not any(name.startswith(start) for name in IDEAS):
            parser.error(f"no idea's name starts with {start!r}")
    if options.seeds < 2:
        parser.error("an interval needs at least 2 seeds")
    names = [name for name in IDEAS if name.startswith(tuple(options.names or [""]))]
    seeds = range(options.first_seed, options.first_seed + options.seeds)

    print("| Idea | Off means | Score | On | Off | Gain (95% interval) |\n|---|---|---|--:|--:|---|", flush=True)
    missed = 0
    with ProcessPoolExecutor(thread_count(None), multiprocessing.get_context("spawn")) as pool:
        arms = dict.fromkeys(arm for name in names for arm in (IDEAS[name].on, IDEAS[name].off))
        pending = {arm: [pool.submit(timed, arm, seed) for seed in seeds] for arm in arms}
        for name in names:
            on, off = (np.array([run.result() for run in pending[arm]]) for arm in (IDEAS[name].on, IDEAS[name].off))
            seconds = on[:, 1].sum() + off[:, 1].sum()
            print(f"{name}: on {on[:, 0].round(3)}, off {off[:, 0].round(3)}, {seconds:.0f} s", file=sys.stderr)
            missed += not print_row(name, on[:, 0], off[:, 0])
    sys.exit(1 if missed else 0)


if __name__ == "__main__":
    main()
