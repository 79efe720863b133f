"""Operands that disagree about layout, odd rows and stencils: one kernel each, with eager's answer."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from fx_fuser.compile import variants
from fx_fuser.compile.fusion import compile_fusion
from fx_fuser.ir.loop.nest import nest_of
from fx_fuser.plan import storage
from fx_fuser.plan.rewrites import unrolling
from fx_fuser.schedule.patches import bank_conflicts, patches_of
from fx_fuser.schedule.schedule import Residence, Schedule, Tiling
from tests.support import programs
from tests.support.parts import axes, buffer, load, part, store
from tests.support.watching import assert_like_eager

i, j = axes(i=1000, j=49)


def patches(copy, *tilings):
    residences = tuple((buffer(name), Residence.PATCH) for name in ("in0", "out0"))
    return patches_of(nest_of(copy), Schedule("", tilings, residences=residences))


def test_whole_odd_rows_are_one_stretch_and_their_transpose_is_many():
    turn = part([i, j], store("out0", 1000 * j + i, load("in0", 49 * i + j)))
    loaded, stored = patches(turn, Tiling((j.atom,), threads=2, unroll=25), Tiling((i.atom,), threads=32))
    assert (loaded.stretches, loaded.length) == (1, 32 * 49)
    assert (stored.stretches, stored.length) == (49, 32)


def test_a_skew_keeps_lanes_that_go_from_stretch_to_stretch_in_different_banks():
    tilings = Tiling((j.atom,), threads=8), Tiling((i.atom,), threads=4, vector=4, unroll=2)
    (patch,) = patches(part([i, j], store("out1", 1000 * j + i, load("in0", 1024 * j + i))), *tilings)
    unskewed = replace(patch, across=(patch.across[0]._replace(skew=0),))
    assert bank_conflicts(patch, tilings, 4) < bank_conflicts(unskewed, tilings, 4)


def test_a_store_that_leaves_gaps_gets_no_patch():
    every_other = part([i], store("out0", 2 * i, load("in0", i)))
    assert [patch.is_stored for patch in patches(every_other, Tiling((i.atom,), threads=32))] == [False]


@pytest.fixture
def one_small_sm(monkeypatch):
    """Schedule for a GPU so small that these tensors are large."""

    def compiled(fusion, target, *arguments):
        rates = replace(target.rates, dram_bytes=target.rates.dram_bytes / 1000, launch=0)
        return compile_fusion(fusion, replace(target, sm_count=1, l2_bytes=1 << 10, rates=rates), *arguments)

    monkeypatch.setattr(variants, "compile_fusion", compiled)
    monkeypatch.setattr(unrolling, "_LARGE_BYTES", 0)
    monkeypatch.setattr(storage, "_MANY_RESULTS", 0)


def rolled_column_norm(x):
    return (x / x.abs().amax(1, keepdim=True)).roll(3, 1)


def padded_total(x):
    return F.pad(x.flip(-1).cumsum(-1).flip(-1), (0, 0, 1, 2))


def pooled_norm(x):
    return F.rms_norm(x, x.shape[-1:]).square().mean(1)


def smoothed(x):
    edged = F.pad(x.tanh(), (1, 1, 1, 1))
    return edged[..., :-2, 1:-1] + edged[..., 2:, 1:-1] + edged[..., 1:-1, :-2] + edged[..., 1:-1, 2:]


@pytest.mark.usefixtures("one_small_sm")
@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (programs.crossed_norm, [(5, 77, 200), (5, 200, 77)]),
        (programs.turned_softmax, [(9, 49, 197)]),
        (rolled_column_norm, [(3, 600, 49)]),
        (padded_total, [(40, 30, 49)]),
        (pooled_norm, [(40, 8, 200)]),
        (smoothed, [(5, 30, 64)]),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_nothing_passes_through_memory(fn, shapes, device):
    watch = assert_like_eager(lambda: (fn, [[torch.randn(shape, device=device) for shape in shapes]]))
    assert [len(variant.program.plan.waves) for segment in watch.segments for variant in segment.variants] == [1]


@pytest.mark.usefixtures("one_small_sm")
@pytest.mark.parametrize(
    ("height", "width", "points"), [(49, 37, 7), (7, 14, 7), (25, 14, 5), (15, 48, 12), (30, 64, 8)]
)
def test_a_thread_takes_several_rows_of_a_stencil(height, width, points, device):
    def fn(x):
        return x.tanh() + smoothed(x)

    (launch,) = assert_like_eager(lambda: (fn, [[torch.randn(5, height, width, device=device)]])).launches
    assert [len(body.part.stores) for body in launch.bodies] == [points]


@pytest.mark.usefixtures("one_small_sm")
@pytest.mark.parametrize(("rows", "width"), [(4099, 12), (3001, 28)])
def test_a_small_team_takes_two_short_rows(rows, width, device):
    def fn(x, places):
        return F.layer_norm(x[places], (width,))

    def make():
        return fn, [[torch.randn(rows, width, device=device), torch.randperm(rows, device=device)]]

    (launch,) = assert_like_eager(make).launches
    assert launch.bodies[0].schedule.tilings[0].unroll == 2


@pytest.mark.usefixtures("one_small_sm")
@pytest.mark.parametrize("images", [30, 700, 5000])
def test_short_padding_takes_turns_with_the_rows_around_it(images, device):
    def fn(x):
        return F.pad(x.cumsum(-1), (0, 0, 1, 2))

    watch = assert_like_eager(lambda: (fn, [[torch.randn(images, 7, 14, device=device)]]))
    assert any("interleaved<" in launch.kernel.source for launch in watch.launches)
