"""Sweep PyTorch's OpInfo database through the backend: on the GPU if there is one, and else on the emulator."""

import argparse
import json
import os
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from queue import SimpleQueue

import torch

from tests.opinfo.outcome import DTYPES, Outcome, Settings
from tests.opinfo.table import write_table
from tests.opinfo.workers import Worker


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.opinfo", description=__doc__)
    parser.add_argument("names", nargs="*", help="entries to run, such as nn.functional.gelu (default: all)")
    parser.add_argument("--jobs", type=positive, default=1, help="how many processes to use")
    parser.add_argument("--samples", type=positive, default=4, help="the cap in float32; other dtypes get half")
    parser.add_argument("--seed", type=int, default=0, help="picks the samples, their values and the slice")
    parser.add_argument("--slice", type=positive, metavar="N", help="run only N entries, picked by the seed")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES, help="the dtypes of the samples")
    parser.add_argument("--dynamic", action="store_true", help="compile with symbolic sizes")
    parser.add_argument("--results", type=Path, help="a log of outcomes; entries that passed in it are not run again")
    parser.add_argument("--table", type=Path, help="the page whose table to rewrite, such as docs/ops.md")
    arguments = parser.parse_args()
    if arguments.table and (arguments.names or arguments.slice or arguments.dtypes != DTYPES):
        parser.error("--table needs all the entries and dtypes")
    return arguments


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def passed_before(log, settings):
    records = map(json.loads, log.read_text().splitlines()) if log and log.exists() else ()
    latest = {r["outcome"]["name"]: Outcome(**r["outcome"]) for r in records if r["settings"] == asdict(settings)}
    return {name: outcome for name, outcome in latest.items() if not outcome.failures}


def sweep(workers, names, settings, log):
    outcomes, idle = passed_before(log, settings), SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def check(name):
        worker = idle.get()
        try:
            outcomes[name] = outcome = worker.check(name)
        finally:
            idle.put(worker)
        print("\n    ".join([f"{name}: {outcome.kind}", *outcome.reasons, *outcome.failures]), flush=True)
        if log:
            with log.open("a") as file:
                file.write(json.dumps({"settings": asdict(settings), "outcome": asdict(outcome)}) + "\n")

    with ThreadPoolExecutor(len(workers)) as pool:
        list(pool.map(check, [name for name in names if name not in outcomes]))
    return [outcomes[name] for name in names]


def main():
    arguments = parse_arguments()
    os.environ.update(FX_FUSER_STRICT="1", FX_FUSER_EMULATE=str(int(not torch.cuda.is_available())))
    settings = Settings(arguments.samples, arguments.seed, arguments.dynamic, arguments.dtypes)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        workers = list(pool.map(Worker, [settings] * arguments.jobs))
    names = arguments.names or workers[0].names
    if unknown := set(names) - set(workers[0].names):
        sys.exit(f"OpInfo has no entry named {', '.join(sorted(unknown))}")
    if arguments.slice:
        names = random.Random(settings.seed).sample(names, min(arguments.slice, len(names)))

    outcomes = sweep(workers, names, settings, arguments.results)
    for worker in workers:
        worker.stop()
    counts = Counter(outcome.kind for outcome in outcomes)
    kinds = ", ".join(f"{count} {kind}" for kind, count in counts.most_common())
    print(f"{sum(outcome.samples for outcome in outcomes)} samples of {len(outcomes)} entries: {kinds}")
    if arguments.table:
        write_table(arguments.table, outcomes, settings)
    return int(counts["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
