"""The work of one process: draw a batch of programs, run it, and print its failures, shrunk."""

import gc
import logging
import warnings
from collections import Counter
from functools import partial

import torch

from tests.fuzz.run import draw, run
from tests.fuzz.shrink import shrink

MAX_FAILURES = 8  # then the run stops
_SEEDS_APART = 1_000_000


def prepare_process():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    gc.freeze()  # torch's modules would otherwise be searched again and again
    gc.set_threshold(50_000)


def run_batch(numbers, options):
    cases = {case: n for n in numbers for case in draw(options.seed * _SEEDS_APART + n, options.ways, options.matmuls)}
    tally = Counter(programs=len(numbers))
    failures = run(list(cases), options.compiler, tally)
    tally["failures"] = len(failures)
    for failure in failures[:MAX_FAILURES]:
        small = shrink(failure, partial(run, compiler=options.compiler), options.shrink)
        print(f"# --seed {options.seed} --first {cases[failure.case]} --programs 1\n{small}", flush=True)
    torch.compiler.reset()
    return tally
