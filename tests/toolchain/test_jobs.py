import sys
import threading

import pytest

from fx_fuser.toolchain import jobs
from tests.support.watching import run_python
from tests.toolchain.samples import kernel


@pytest.mark.parametrize(("count", "workers", "largest", "batches"), [(3, 16, 24, 3), (40, 4, 24, 4), (9, 2, 4, 4)])
def test_split(count, workers, largest, batches):
    kernels = [kernel(f"k{i}", body=";" * 2 ** (i % 12)) for i in range(count)]
    split = jobs.split(kernels, workers, largest)
    assert len(split) == batches and all(0 < len(batch) <= largest for batch in split)
    assert sorted(member.name for batch in split for member in batch) == sorted(member.name for member in kernels)


def test_a_long_kernel_gets_a_batch_to_itself():
    long = kernel("long", body=";" * 10_000)
    assert [long] in jobs.split([*map(kernel, "abcd"), long], workers=2, largest=24)


def test_cores_respect_a_containers_quota(monkeypatch, tmp_path):
    monkeypatch.delenv("MAX_JOBS", raising=False)
    monkeypatch.setattr(jobs.os, "sched_getaffinity", lambda pid: range(64))
    monkeypatch.setattr(jobs, "CPU_QUOTA", tmp_path / "cpu.max")
    jobs.CPU_QUOTA.write_text("max 100000")
    assert jobs.cores() == 64
    jobs.CPU_QUOTA.write_text("250000 100000")
    assert jobs.cores() == 3


def test_batches_run_side_by_side():
    barrier, arrivals = threading.Barrier(3), []
    jobs.run(lambda batch: arrivals.append(barrier.wait(timeout=60)), [[kernel(name)] for name in "abc"], workers=3)
    assert sorted(arrivals) == [0, 1, 2]


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_a_terminal(terminal, monkeypatch, capsys):
    asked = threading.Event()
    monkeypatch.setattr(jobs, "QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: asked.set() or terminal)
    jobs.run(lambda batch: asked.wait(timeout=60), [[kernel("a"), kernel("b")]], workers=1)
    assert ("built 0 of 2 kernels" in capsys.readouterr().err) == terminal


LATE = """
import threading
from fx_fuser.toolchain import jobs

def serve():
    threading.main_thread().join()
    jobs.run(print, [["built"]], 2)

threading.Thread(target=serve).start()
"""


def test_a_thread_can_build_after_the_main_one_has_returned():
    assert "built" in run_python("-c", LATE).stdout
