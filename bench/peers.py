"""Times fastrl beside a peer library on the same work, and prints a Markdown table.

    python bench/peers.py --peer-python PEERS/bin/python [--peer-python ...] [WORKLOAD ...]

Each file in bench/workloads/ is a workload (those that start with _ are shared code). It defines

    PEER      the peer's import name; the first interpreter that has it runs that side
    ours()    a generator that sets up, then does one round of work per `next` and yields its
              (environment steps, optimiser steps) so far, read from the library's own counters
    theirs()  the same for the peer

and imports its libraries inside those functions. Each side lives in a process of its own. After untimed rounds that
compile everything, they take turns, so that noise on the machine falls on both. The exit status is 1 if fastrl is
behind on any workload.
"""

import argparse
import contextlib
import importlib
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

WARM_UP_ROUNDS = 2


def load_workload(name):
    return importlib.import_module(f"workloads.{name.replace('-', '_')}")


def serve(name, side):
    """Do a round for each line of input."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a library prints must not pass for a reply.
    rounds, before = getattr(load_workload(name), side)(), (0, 0)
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
        sys.exit(f"{' '.join(process.args)} failed")
    seconds, *work = json.loads(reply)
    return seconds, work


def interpreter_with(module, interpreters):
    probe = f"import importlib.util, sys; sys.exit(importlib.util.find_spec({module!r}) is None)"
    for python in interpreters:
        if subprocess.run([python, "-c", probe]).returncode == 0:
            return python
    sys.exit(f"no interpreter has {module}; give one with --peer-python")


def compare(name, peer_python, rounds):
    """The (steps, updates) of one round, and both sides' seconds for each round."""
    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        sides = [
            stack.enter_context(subprocess.Popen([python, __file__, "--serve", side, name], **pipes))
            for python, side in ((sys.executable, "ours"), (peer_python, "theirs"))
        ]
        results = [[one_round(side) for side in sides] for _ in range(WARM_UP_ROUNDS + rounds)][WARM_UP_ROUNDS:]
    work = results[0][0][1]
    for (_, ours), (_, theirs) in results:
        if not ours == theirs == work:
            sys.exit(f"{name}: the (steps, updates) of a round differ: ours {ours}, theirs {theirs}, at first {work}")
    return work, [(ours, theirs) for (ours, _), (theirs, _) in results]


def main():
    names = sorted(file.stem.replace("_", "-") for file in Path(__file__).with_name("workloads").glob("[!_]*.py"))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"default: {', '.join(names)}")
    parser.add_argument("--peer-python", action="append", default=[], metavar="PYTHON")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(names):
        parser.error(f"unknown workload {min(unknown)!r}; expected {', '.join(names)}")
    if options.serve:
        return serve(options.workloads[0], options.serve)

    print("| Workload | Steps, updates a round | fastrl, steps/s | Peer | Peer, steps/s | Ratio | Range of rounds |")
    print("|---|--:|--:|---|--:|--:|--:|", flush=True)
    behind = False
    for name in options.workloads or names:
        peer = load_workload(name).PEER
        python = interpreter_with(peer, [*options.peer_python, sys.executable])
        (steps, updates), seconds = compare(name, python, options.rounds)
        ours, theirs = (steps / statistics.median(side) for side in zip(*seconds, strict=True))
        ratios = [their_seconds / our_seconds for our_seconds, their_seconds in seconds]
        behind |= ours < theirs
        print(
            f"| {name} | {steps:,}, {updates:,} | {ours:,.0f} | {peer} | {theirs:,.0f} | {ours / theirs:.2f}"
            f" | {min(ratios):.2f} to {max(ratios):.2f} |",
            flush=True,
        )
    sys.exit(1 if behind else 0)


if __name__ == "__main__":
    main()
