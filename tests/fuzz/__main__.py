"""Run random programs through the compiler in strict mode, on the GPU if there is one, and compare them with eager."""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import get_args

os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")

from fx_fuser.toolchain import CompilerName
from tests.fuzz.batches import MAX_FAILURES, prepare_process, run_batch
from tests.fuzz.run import DEVICE

_BATCH = 100


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--programs", type=int, default=200, help="how many to draw")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="the number of the first program, to repeat one")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--ways", type=int, default=1, help="choices of schedules and target for each program")
    parser.add_argument(
        "--matmuls", choices=("few", "many"), help="draw programs that are mostly matmuls of so many rows"
    )
    parser.add_argument("--compiler", choices=get_args(CompilerName), default="nvrtc", help="on a GPU")
    parser.add_argument("--shrink", type=float, default=20, metavar="SECONDS", help="to spend on each failure")
    options = parser.parse_args()
    if min(options.programs, options.jobs, options.ways) < 1:
        parser.error("--programs, --jobs and --ways must be at least 1")
    return options


def collect(tallies):
    total = Counter()
    for tally in tallies:
        total += tally
        if total["failures"] >= MAX_FAILURES:
            break
    return total


def main():
    options, start = parse(), time.monotonic()
    os.environ |= {"FX_FUSER_STRICT": "1", "FX_FUSER_EMULATE": str(int(DEVICE == "cpu"))}
    numbers = range(options.first, options.first + options.programs)
    size = _BATCH if options.jobs == 1 else min(_BATCH, -(-len(numbers) // (3 * options.jobs)))
    batches = [numbers[place : place + size] for place in range(0, len(numbers), size)]
    work = partial(run_batch, options=options)
    # These kernels will never be wanted again, so they stay out of the user's cache.
    with tempfile.TemporaryDirectory() as cache:
        os.environ.setdefault("FX_FUSER_CACHE_DIR", cache)
        if options.jobs == 1:
            prepare_process()
            tally = collect(map(work, batches))
        else:
            with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn"), prepare_process) as pool:
                tally = collect(pool.map(work, batches))
                pool.shutdown(cancel_futures=True)
    failures = tally.pop("failures", 0)
    print("\n".join(f"{count:8} {name}" for name, count in sorted(tally.items())))
    print(f"{failures} failures in {tally['programs']} programs on {DEVICE}, in {time.monotonic() - start:.0f} s")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
