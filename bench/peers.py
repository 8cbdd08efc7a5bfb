"""Times fastrl beside its last release and its peers on the same work. Prints a Markdown table, and can draw a chart.

    python bench/peers.py [--chart docs/speed.png] [--sides release,sbx] [WORKLOAD ...]

The first run installs the release, and each file of bench/peer_environments/, in bench/.peers/.
Each file in bench/workloads/ is a workload (those that start with _ are shared code). It defines

    ours()    a generator that sets up, then does one round of work per `next` and yields its
              (environment steps, optimiser steps) so far, read from the library's own counters; the release runs it too
    PEERS     such a function for each peer, by the peer's import name
    TARGET    the ratio to reach over each of them

and may define UNIT (for "steps"), WARM_UP_ROUNDS and IN_RELEASE (False for an algorithm that the release lacks). A file
may instead define CASES, which is such a function as `ours` by name; those race only the release. A workload imports
its libraries inside those functions. Each side lives in a process of its own. After untimed rounds that compile
everything, they take turns, so that noise on the machine falls on all. The exit status is 1 if a target is missed.

Every side may use every core, and the race fails unless all did the same environment steps and optimiser steps. Dense
PPO and TRPO have separate tanh policy and value networks, and the off-policy algorithms use ReLU. Except in cold-start,
no side uses running or layer normalisation. Each workload's file gives its task and its sizes.
"""

import argparse
import contextlib
import dataclasses
import functools
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import types
from pathlib import Path

import sides

HERE = Path(__file__).resolve().parent
# By file. Every other workload must be no slower than the release.
TARGETS_OVER_RELEASE = {
    "cold-start": 3,
    "ddpg": 2,
    "ddpg-large": 2,
    "dqn": 1.8,
    "es": 1.6,
    "general": 1.6,
    "ppo-default": 2,
    "ppo-gru": 2,
    "ppo-pendulum": 2,
    "ppo-wide": 2.3,
    "sac-large": 2,
}
NO_SLOWER = 1
NOISE = 0.1


@dataclasses.dataclass(frozen=True)
class Comparison:
    workload: str
    rival: sides.Side
    work: list  # the (steps, updates) of one round
    our_seconds: list
    their_seconds: list

    @property
    def ratios(self):
        return [theirs / ours for ours, theirs in zip(self.our_seconds, self.their_seconds, strict=True)]

    @property
    def ratio(self):
        return statistics.median(self.ratios)

    @property
    def target(self):
        if self.rival.name == "release":
            return TARGETS_OVER_RELEASE.get(file_of(self.workload), NO_SLOWER)
        return load_workload(self.workload).TARGET

    @property
    def missed(self):
        if self.rival.name == "release" and self.target == NO_SLOWER:
            # The same code would miss a median of 1 in every other run.
            return max(self.ratios) < 1 or self.ratio < 1 - NOISE
        return self.ratio < self.target

    def speed(self, seconds):
        unit = getattr(load_workload(self.workload), "UNIT", "steps")
        median = statistics.median(seconds)
        return f"{median:.2f} s" if self.work[0] == 1 else f"{self.work[0] / median:,.0f} {unit}/s"

    def table_row(self):
        cells = [
            self.workload,
            "{:,}, {:,}".format(*self.work),
            self.speed(self.our_seconds),
            f"{self.rival.title} {self.rival.version}",
            self.speed(self.their_seconds),
            f"{self.ratio:.2f} ({min(self.ratios):.2f}-{max(self.ratios):.2f})",
            f"{self.target:g}" + (", **missed**" if self.missed else ""),
        ]
        return f"| {' | '.join(cells)} |"


def file_of(name):
    return name.partition("/")[0]


def load_workload(name):
    file, _, case = name.partition("/")
    module = importlib.import_module(f"workloads.{file.replace('-', '_')}")
    return types.SimpleNamespace(ours=module.CASES[case], PEERS={}) if case else module


def workload_names():
    """A file's name, or FILE/CASE."""
    names = []
    for file in sorted(path.stem.replace("_", "-") for path in (HERE / "workloads").glob("[!_]*.py")):
        names += [f"{file}/{case}" for case in getattr(load_workload(file), "CASES", ())] or [file]
    return names


def serve(name, side):
    """Do a round for each line of input."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a library prints must not pass for a reply.
    workload = load_workload(name)
    rounds = workload.PEERS.get(side, workload.ours)()
    before = (0, 0)
    for _ in sys.stdin:
        started = time.perf_counter()
        counts = [int(count) for count in next(rounds)]
        seconds = time.perf_counter() - started
        print(json.dumps([seconds, counts[0] - before[0], counts[1] - before[1]]), file=replies, flush=True)
        before = counts


def play(*processes):
    """One round in each, all at once: their (seconds, work)."""
    for process in processes:
        print(file=process.stdin, flush=True)
    results = []
    for process in processes:
        reply = process.stdout.readline()
        if not reply:
            sys.exit(f"{' '.join(map(str, process.args))} failed")
        seconds, *work = json.loads(reply)
        results.append((seconds, work))
    return results


def compare(name, rivals, rounds):
    racing = [sides.Side("fastrl"), *rivals]
    with contextlib.ExitStack() as stack:
        # In a checkout, `python -c` would import that fastrl on every side.
        elsewhere = stack.enter_context(tempfile.TemporaryDirectory())
        start = functools.partial(
            subprocess.Popen, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=elsewhere
        )
        processes = [
            stack.enter_context(
                start([side.python, HERE / "peers.py", "--serve", side.name, name], env=side.environment)
            )
            for side in racing
        ]
        # Two groups, since a peer may time itself in its first round to choose its fastest way.
        ours = [process for side, process in zip(racing, processes, strict=True) if side.name in ("fastrl", "release")]
        for group in (ours, [process for process in processes if process not in ours]):
            for _ in range(getattr(load_workload(name), "WARM_UP_ROUNDS", 2)):
                play(*group)
        turns = [[play(process)[0] for process in processes] for _ in range(rounds)]
    works = [[work for _, work in turn] for turn in turns]
    if any(work != works[0][0] for turn in works for work in turn):
        sys.exit(f"{name}: the (steps, updates) differ among {[side.name for side in racing]}: {works}")
    own, *theirs = ([seconds for seconds, _ in side] for side in zip(*turns, strict=True))
    return [Comparison(name, rival, works[0][0], own, seconds) for rival, seconds in zip(rivals, theirs, strict=True)]


def rivals_in(name, options):
    peers = [peer for peer in load_workload(name).PEERS if peer in options.sides]
    races_release = "release" in options.sides and getattr(load_workload(name), "IN_RELEASE", True)
    release = [sides.release(options.peers, options.release)] if races_release else []
    return release + [sides.peer(peer, options.peers) for peer in peers]


def absolute(text):
    return Path(text).absolute()


def parse_options():
    names = workload_names()
    rivals = ["release", *sorted({peer for name in names for peer in load_workload(name).PEERS})]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"default: {', '.join(names)}")
    parser.add_argument("--sides", default=",".join(rivals), help="whom to race; default: %(default)s")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", type=Path, help="a picture to write; needs the plot extra")
    parser.add_argument("--peers", type=absolute, default=HERE / ".peers", help="where the other sides are installed")
    parser.add_argument("--release", type=absolute, help=f"a built checkout of {sides.RELEASE_COMMIT} to use")
    options = parser.parse_args()
    options.sides = options.sides.split(",")
    if unknown := set(options.sides) - set(rivals):
        parser.error(f"unknown side {min(unknown)!r}; expected {', '.join(rivals)}")
    if unknown := set(options.workloads) - {*names, *map(file_of, names)}:
        parser.error(f"unknown workload {min(unknown)!r}; expected {', '.join(names)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    options.workloads = [
        name for wanted in options.workloads or names for name in names if wanted in (name, file_of(name))
    ]
    return options


def main():
    options = parse_options()
    if options.chart:
        from speed_chart import draw

    print("| Workload | Steps, updates a round | fastrl | Against | Its speed | Ratio (range) | Target |")
    print("|---|--:|--:|---|--:|--:|--:|", flush=True)
    comparisons = []
    for name in options.workloads:
        if not (rivals := rivals_in(name, options)):
            print(f"skipped {name}, which none of those sides runs", file=sys.stderr)
            continue
        for each in compare(name, rivals, options.rounds):
            print(each.table_row(), flush=True)
            comparisons.append(each)
    if not comparisons:
        sys.exit("nothing was measured")
    if options.chart:
        draw(comparisons, options.chart)
    sys.exit(1 if any(each.missed for each in comparisons) else 0)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve(sys.argv[3], sys.argv[2])
    else:
        main()
