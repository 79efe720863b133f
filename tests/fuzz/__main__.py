"""Run random programs through the compiler in strict mode, on the GPU if there is one, and compare them with eager."""

import argparse
import gc
import logging
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import get_args

os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # asks for a GPU in a way that lets workers be forked
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")

import torch

from fx_fuser.toolchain import CompilerName
from tests.fuzz.run import DEVICE, draw, run
from tests.fuzz.shrink import shrink

_BATCH = 100
_MAX_FAILURES = 8  # then the run stops
_SEEDS_APART = 1_000_000


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--programs", type=int, default=200, help="how many to draw")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="the number of the first program, to repeat one")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--ways", type=int, default=1, help="choices of schedules and target for each program")
    parser.add_argument("--compiler", choices=get_args(CompilerName), default="nvrtc", help="on a GPU")
    parser.add_argument("--shrink", type=float, default=20, metavar="SECONDS", help="to spend on each failure")
    options = parser.parse_args()
    if min(options.programs, options.jobs, options.ways) < 1:
        parser.error("--programs, --jobs and --ways must be at least 1")
    return options


def run_batch(numbers, options):
    cases = {case: n for n in numbers for case in draw(options.seed * _SEEDS_APART + n, options.ways)}
    tally = Counter(programs=len(numbers))
    failures = run(list(cases), options.compiler, tally)
    tally["failures"] = len(failures)
    for failure in failures[:_MAX_FAILURES]:
        small = shrink(failure, partial(run, compiler=options.compiler), options.shrink)
        print(f"# --seed {options.seed} --first {cases[failure.case]} --programs 1\n{small}", flush=True)
    torch.compiler.reset()
    return tally


def collect(tallies):
    total = Counter()
    for tally in tallies:
        total += tally
        if total["failures"] >= _MAX_FAILURES:
            break
    return total


def main():
    options, start = parse(), time.monotonic()
    os.environ |= {"FX_FUSER_STRICT": "1", "FX_FUSER_EMULATE": str(int(DEVICE == "cpu"))}
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    gc.freeze()  # torch's modules would otherwise be searched again and again
    gc.set_threshold(50_000)
    numbers = range(options.first, options.first + options.programs)
    size = _BATCH if options.jobs == 1 else min(_BATCH, -(-len(numbers) // (3 * options.jobs)))
    batches = [numbers[place : place + size] for place in range(0, len(numbers), size)]
    work = partial(run_batch, options=options)
    # These kernels will never be wanted again, so they stay out of the user's cache.
    with tempfile.TemporaryDirectory() as cache:
        os.environ.setdefault("FX_FUSER_CACHE_DIR", cache)
        if options.jobs == 1:
            tally = collect(map(work, batches))
        else:
            with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
                tally = collect(pool.map(work, batches))
                pool.shutdown(cancel_futures=True)
    failures = tally.pop("failures", 0)
    print("\n".join(f"{count:8} {name}" for name, count in sorted(tally.items())))
    print(f"{failures} failures in {tally['programs']} programs on {DEVICE}, in {time.monotonic() - start:.0f} s")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
