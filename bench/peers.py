"""Times fastrl beside its peers on the same work. Prints a Markdown table, and can draw a chart.

    python bench/peers.py [--chart docs/speed.png] [WORKLOAD ...]

The first run installs each file of bench/peer_environments/ into a virtual environment in bench/.peers/.
Each file in bench/workloads/ is a workload (those that start with _ are shared code). It defines

    ours()    a generator that sets up, then does one round of work per `next` and yields its
              (environment steps, optimiser steps) so far, read from the library's own counters
    PEERS     such a function for each peer, by the peer's import name
    TARGET    the ratio to reach over each of them

and may define UNIT (for "steps") and WARM_UP_ROUNDS. It imports its libraries inside those functions. Each side lives
in a process of its own. After untimed rounds that compile everything, they take turns, so that noise on the machine
falls on all. The exit status is 1 if a target is missed.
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
import time
import venv
from pathlib import Path

HERE = Path(__file__).resolve().parent
DISTRIBUTIONS = {"sbx": "sbx-rl", "stable_baselines3": "stable-baselines3", "sb3_contrib": "sb3-contrib"}
TITLES = {"sbx": "SBX", "stable_baselines3": "Stable-Baselines3", "sb3_contrib": "sb3-contrib", "envpool": "EnvPool"}


@dataclasses.dataclass(frozen=True)
class Comparison:
    workload: str
    peer: str
    work: list  # the (steps, updates) of one round
    our_seconds: list
    their_seconds: list

    @property
    def peer_title(self):
        return TITLES.get(self.peer, self.peer)

    @property
    def ratios(self):
        return [theirs / ours for ours, theirs in zip(self.our_seconds, self.their_seconds, strict=True)]

    @property
    def ratio(self):
        return statistics.median(self.ratios)

    def speed(self, seconds):
        unit, median = getattr(load_workload(self.workload), "UNIT", "steps"), statistics.median(seconds)
        return f"{median:.1f} s" if self.work[0] == 1 else f"{self.work[0] / median:,.0f} {unit}/s"


def workload_names():
    return sorted(file.stem.replace("_", "-") for file in (HERE / "workloads").glob("[!_]*.py"))


def load_workload(name):
    return importlib.import_module(f"workloads.{name.replace('-', '_')}")


def serve(name, side):
    """Do a round for each line of input."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a library prints must not pass for a reply.
    workload = load_workload(name)
    rounds, before = workload.PEERS.get(side, workload.ours)(), (0, 0)
    for _ in sys.stdin:
        started = time.perf_counter()
        counts = [int(count) for count in next(rounds)]
        seconds = time.perf_counter() - started
        print(json.dumps([seconds, counts[0] - before[0], counts[1] - before[1]]), file=replies, flush=True)
        before = counts


def one_round(process):
    print(file=process.stdin, flush=True)
    reply = process.stdout.readline()
    if not reply:
        sys.exit(f"{' '.join(map(str, process.args))} failed")
    seconds, *work = json.loads(reply)
    return seconds, work


@functools.cache
def interpreter_of(peer, folder):
    """The Python that has the peer, installed now if need be, and the peer's version."""
    distribution = DISTRIBUTIONS.get(peer, peer)
    wanted = next(
        file for file in (HERE / "peer_environments").glob("*.txt") if f"{distribution}==" in file.read_text()
    )
    python, installed = folder / wanted.stem / "bin" / "python", folder / wanted.stem / wanted.name
    if not installed.exists() or installed.read_text() != wanted.read_text():
        print(f"installing {wanted.name} in {installed.parent}", file=sys.stderr)
        venv.create(installed.parent, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "-r", wanted], check=True)
        installed.write_text(wanted.read_text())
    probe = f"import importlib.metadata as m; print(m.version({distribution!r}))"
    return python, subprocess.check_output([python, "-c", probe], text=True).strip()


def compare(name, folder, rounds):
    workload = load_workload(name)
    pythons = {"fastrl": sys.executable} | {peer: interpreter_of(peer, folder)[0] for peer in workload.PEERS}
    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        sides = [
            stack.enter_context(subprocess.Popen([python, __file__, "--serve", side, name], **pipes))
            for side, python in pythons.items()
        ]
        total = getattr(workload, "WARM_UP_ROUNDS", 2) + rounds
        results = [[one_round(side) for side in sides] for _ in range(total)][-rounds:]
    work = results[0][0][1]
    if any(done != work for turn in results for _, done in turn):
        sys.exit(f"{name}: the (steps, updates) differ among {list(pythons)}: {[[w for _, w in t] for t in results]}")
    ours, *theirs = ([seconds for seconds, _ in side] for side in zip(*results, strict=True))
    return [Comparison(name, peer, work, ours, seconds) for peer, seconds in zip(workload.PEERS, theirs, strict=True)]


def main():
    names = workload_names()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"default: {', '.join(names)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", type=Path, help="a picture to write; needs the plot extra")
    parser.add_argument("--peers", type=Path, default=HERE / ".peers", help="where the peers are installed")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(names):
        parser.error(f"unknown workload {min(unknown)!r}; expected {', '.join(names)}")
    if options.serve:
        return serve(options.workloads[0], options.serve)
    if options.chart:
        from speed_chart import draw

    print("| Workload | Steps, updates a round | fastrl | Peer | Its speed | Ratio (range) | Target |")
    print("|---|--:|--:|---|--:|--:|--:|", flush=True)
    comparisons, missed = [], False
    for name in options.workloads or names:
        for each in compare(name, options.peers, options.rounds):
            target, version = load_workload(name).TARGET, interpreter_of(each.peer, options.peers)[1]
            cells = [name, "{:,}, {:,}".format(*each.work), each.speed(each.our_seconds)]
            cells += [f"{each.peer_title} {version}", each.speed(each.their_seconds)]
            cells += [f"{each.ratio:.2f} ({min(each.ratios):.2f}-{max(each.ratios):.2f})"]
            print("|", " | ".join(cells), f"| {target:g}{', **missed**' * (each.ratio < target)} |", flush=True)
            comparisons.append(each)
            missed |= each.ratio < target
    if options.chart:
        draw(comparisons, options.chart)
    sys.exit(1 if missed else 0)


if __name__ == "__main__":
    main()
