"""The emulator finds a wait that is missing from tiles.cuh, though the answer may come out right without it."""

import pytest
import torch

from fx_fuser.emulator import EmulatorError, compiler, launch
from fx_fuser.schedule.schedule import Feed
from fx_fuser.toolchain import cache
from tests.support.epilogues import always_tiled
from tests.support.watching import Watch

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU these would be races")


@pytest.mark.parametrize(
    ("feed", "line", "finding"),
    [
        (
            Feed.TMA,
            "hardware::wait_for_phase(memory->full + stage, phase);",
            "TMA may not have delivered|may still read",
        ),
        (Feed.TMA, "hardware::wait_for_phase(memory->empty + stage, phase ^ 1);", "may still read|deadlock"),
        (Feed.TMA, "hardware::wgmma_wait<1>();", "wgmma may still read"),
        (Feed.TMA, "signal(memory->empty + before);", "deadlock"),
        (Feed.THREADS, "hardware::wgmma_wait<0>();", "missing wgmma_wait"),
        (Feed.THREADS, "hardware::fence_async_proxy();", "missing fence_async_proxy"),
    ],
)
def test_a_planted_fault_is_found(feed, line, finding, monkeypatch):
    assert line in compiler._kernel_prelude()
    planted = compiler._kernel_prelude().replace(line, "")
    monkeypatch.setattr(compiler, "_kernel_prelude", lambda: planted)
    monkeypatch.setattr(compiler, "_kernel_context", lambda: cache.key(planted))
    monkeypatch.setattr(launch, "_launchers", {})
    left, right = torch.ones(32, 512, dtype=torch.bfloat16), torch.ones(512, 32, dtype=torch.bfloat16)
    with always_tiled(feed), pytest.raises(EmulatorError, match=finding):
        Watch().compile(lambda a, b: (a @ b).relu())(left, right)
