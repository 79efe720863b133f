"""Spreads kernels over the cores, and shows progress when they take long."""

import math
import os
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

from fx_fuser.codegen.kernel import Kernel

QUIET_SECONDS = 3.0  # a shorter build shows nothing
REDRAW_SECONDS = 0.25
CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")

Batch = list[Kernel]


def cores() -> int:
    """MAX_JOBS, as for torch's extensions, or else the cores that this process and its container may use."""
    if (jobs := os.environ.get("MAX_JOBS", "")).isdecimal() and int(jobs):
        return int(jobs)
    count = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # there is no quota
        quota, period = map(int, CPU_QUOTA.read_text().split())
        count = min(count, math.ceil(quota / period))
    return count


def split(kernels: Sequence[Kernel], workers: int, largest: int) -> list[Batch]:
    """The fewest batches that keep every worker busy to the end, with about as much text in each."""
    rounds = math.ceil(len(kernels) / (workers * largest))
    batches: list[Batch] = [[] for _ in range(min(len(kernels), rounds * workers))]
    for kernel in sorted(kernels, key=lambda kernel: len(kernel.source), reverse=True):
        open_batches = (batch for batch in batches if len(batch) < largest)
        min(open_batches, key=lambda batch: sum(len(member.source) for member in batch)).append(kernel)
    return batches


def run(job: Callable[[Batch], None], batches: Sequence[Batch], workers: int) -> None:
    """Run the job on every batch, and then raise the first failure if there was one."""
    start, line = time.monotonic(), ""
    pool = ThreadPoolExecutor(workers, thread_name_prefix="fx_fuser-build")
    try:
        sizes = {_submit(pool, job, batch): len(batch) for batch in batches}
        while pending := wait(sizes, timeout=REDRAW_SECONDS).not_done:
            elapsed = time.monotonic() - start
            if elapsed > QUIET_SECONDS and sys.stderr is not None and sys.stderr.isatty():
                done = sum(size for future, size in sizes.items() if future not in pending)
                line = f"fx_fuser: built {done} of {sum(sizes.values())} kernels, {elapsed:.0f} s"
                print(f"\r{line}", end="", file=sys.stderr, flush=True)
    finally:
        if line:
            print(f"\r{' ' * len(line)}\r", end="", file=sys.stderr, flush=True)
        pool.shutdown(cancel_futures=True)
    for future in sizes:
        future.result()


def _submit(pool: ThreadPoolExecutor, job: Callable[[Batch], None], batch: Batch) -> Future[None]:
    try:
        return pool.submit(job, batch)
    except RuntimeError:  # the main thread has returned, and a server's other threads go on
        job(batch)
        done = Future[None]()
        done.set_result(None)
        return done
