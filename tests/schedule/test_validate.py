from dataclasses import replace

import pytest
import torch

from fx_fuser.codegen.lower import lower
from fx_fuser.ir import index as ix
from fx_fuser.ir.facts import Facts
from fx_fuser.ir.layout import contiguous_strides
from fx_fuser.ir.reducers import MAX, SUM
from fx_fuser.ir.tensor import build, views
from fx_fuser.ir.tensor.nodes import Fusion, Output
from fx_fuser.plan import plan
from fx_fuser.schedule import proposals
from fx_fuser.schedule.problem import Problem
from fx_fuser.schedule.resources import shared_bytes
from fx_fuser.schedule.rewrites import suited
from fx_fuser.schedule.schedule import Residence, Schedule, Tiling
from fx_fuser.schedule.validate import ScheduleError, validate
from fx_fuser.target import Target
from tests.support.parts import buffer


def spread(x, like, places):
    return views.broadcast_in_dim(x, like.shape, places)


PROGRAMS = {
    "pointwise": lambda x: [build.apply("add", x, spread(views.select(x, 0, 0), x, [1]))],
    "transpose": lambda x: [views.permute(x, [1, 0])],
    "rows": lambda x: [build.reduce(SUM, x, [1])],
    "columns": lambda x: [build.reduce(MAX, x, [0])],
    "centre": lambda x: [build.apply("sub", x, spread(build.reduce(SUM, x, [1]), x, [0]))],
    "both": lambda x: [build.reduce(SUM, x, [1]), build.reduce(SUM, x, [0])],
    "scan": lambda x: [build.scan(SUM, x, 1)],
    "sort": lambda x: [build.sort(x, 1, 5, descending=True)],
    "middle": lambda x: [build.reduce(SUM, x, [0, 2])],
}


def part_of(name, shape, facts=None):
    x = build.tensor_input(0, shape, contiguous_strides(shape), torch.float32)
    outputs = tuple(Output(y, contiguous_strides(y.shape)) for y in PROGRAMS[name](x))
    [[part]] = plan(Fusion((x,), outputs), facts or Facts(), lambda *parts: None).waves
    return part


def schedule_of(part, shape, *tilings, **flags):
    """One tiling for each axis of `shape`."""
    axes = {axis.stop: axis for axis in part.axes}
    pairs = zip(shape, tilings, strict=True)
    return Schedule("by hand", tuple(Tiling((axes[size],), **fields) for size, fields in pairs), **flags)


@pytest.mark.parametrize("target", [Target(), Target(arch=80, sm_count=2, shared_bytes=48 << 10)])
@pytest.mark.parametrize("shape", [(17, 19), (4096, 1001), (40, 4096), (20, 50257), (100_000, 24)])
@pytest.mark.parametrize("name", [name for name in PROGRAMS if name not in ("middle", "sort")])
def test_every_proposal_is_valid(name, shape, target):
    part = part_of(name, shape)
    proposed = list(proposals(Problem(part, target, Facts())))
    assert proposed or name == "both"
    for schedule in proposed:
        validate(part, schedule, target)


WARP = {"threads": 32}
WHOLE = {"threads": 32, "blocks": 1, "steps": None}
PEELED = {**WHOLE, "vector": 8, "peel": 0}
PATCHED = {"residences": ((buffer("in0"), Residence.PATCH),)}


@pytest.mark.parametrize(
    ("name", "row", "col", "flags", "reason"),
    [
        ("pointwise", {}, {"threads": 48}, {}, "not whole warps"),
        ("pointwise", {"threads": 64}, WARP, {}, "at most 1024 threads"),
        ("pointwise", {"unroll": 0}, WARP, {}, "row: unroll must be a positive integer, not 0"),
        ("pointwise", {}, {**WARP, "vector": 8}, {}, "vectors of 8 do not divide 300"),
        ("pointwise", {}, {**WARP, "blocks": 3, "steps": 3}, {}, "cover 288 of 300"),
        ("pointwise", {"vector": 2, "peel": 0}, WARP, {}, "only the last tiling"),
        ("pointwise", {}, PEELED, {}, "repeat its edges"),
        ("pointwise", {}, {**WARP, "vector": 256, "peel": 0}, {}, "too few to peel"),
        ("columns", {}, {**WARP, "vector": 8, "peel": 0}, {}, "only reduced axes can be peeled"),
        ("rows", {}, {**WARP, "blocks": 10}, {"cluster": True}, "at most 8 blocks, not 10"),
        ("rows", {}, WARP, {"cluster": True}, "must say how many blocks"),
        ("centre", {}, WARP, {}, "must stay in one block or cluster"),
        ("centre", {}, WHOLE, {"staged": True}, "fixed number of steps"),
        ("centre", {"unroll": 2}, {**WHOLE, "steps": 10}, {"staged": True}, "stages one row"),
        ("centre", {}, {**WHOLE, "vector": 4, "steps": 1000}, {"staged": True}, "512000 bytes of shared memory"),
        ("rows", {"blocks": 2, "steps": None}, WHOLE, {"prefetch": True}, "to be prefetched"),
        ("centre", {}, WHOLE, PATCHED, "wait in a patch for several passes"),
        ("rows", {}, PEELED, PATCHED, "with patches no tiling is peeled"),
        ("rows", {}, WHOLE, {**PATCHED, "persistent_blocks": 2}, "patches cannot go with"),
        ("both", {}, WHOLE, {}, "a row must fit in one step"),
        ("both", {}, {"threads": 320}, {"cluster": True}, "cannot use a cluster"),
        ("sort", {}, WARP, {}, "row cannot be split among blocks"),
        ("sort", {}, {"threads": 320}, {}, "a power of two"),
        ("sort", {"unroll": 2}, WHOLE, {}, "a thread sorts one row"),
        ("scan", {}, WARP, {}, "cannot be split among blocks"),
        ("scan", {}, WHOLE, {"backwards": True}, "cannot walk backwards"),
    ],
)
def test_says_what_is_wrong(name, row, col, flags, reason):
    part = part_of(name, (40, 300))
    with pytest.raises(ScheduleError, match=reason):
        validate(part, schedule_of(part, (40, 300), row, col, **flags), Target())


def test_each_axis_is_in_one_tiling():
    part = part_of("rows", (40, 300))
    first, second = part.axes
    for axes, reason in [
        ((first,), "is in 0"),
        ((first, second, first), "is in 2"),
        ((first, second, ix.axis_symbol("other", 5)), "no axis other"),
    ]:
        with pytest.raises(ScheduleError, match=reason):
            validate(part, Schedule("by hand", (Tiling(axes, threads=32),)), Target())


def test_a_team_is_evenly_spaced():
    shape = (20, 30, 40)
    part = part_of("middle", shape)
    validate(part, schedule_of(part, shape, {"threads": 4}, {}, {"threads": 8}), Target())
    with pytest.raises(ScheduleError, match="evenly spaced"):
        validate(part, schedule_of(part, shape, {"threads": 4}, {"threads": 2}, {"threads": 8}), Target())


def test_peeling_follows_only_steady_rows():
    part = part_of("rows", (40, 301))
    (row,) = (axis for axis in part.axes if axis.stop == 40)
    col = {**PEELED, "peel": 301 * row.expr}
    validate(part, schedule_of(part, (40, 301), {}, col), Target())
    with pytest.raises(ScheduleError, match="where the vectors start"):
        validate(part, schedule_of(part, (40, 301), {"unroll": 2}, col), Target())


def test_clusters_need_sm_90():
    part = part_of("centre", (40, 300))
    schedule = schedule_of(part, (40, 300), {}, {**WHOLE, "blocks": 2}, cluster=True)
    validate(part, schedule, Target())
    with pytest.raises(ScheduleError, match="sm_80 has at most 1"):
        validate(part, schedule, Target(arch=80))


def test_a_symbolic_size_becomes_a_condition():
    width = ix.size_symbol("width", 1)
    part = part_of("centre", (40, width.expr), Facts({width: 100}))
    schedule = schedule_of(part, (40, width.expr), {}, {"threads": 128, "blocks": 1})
    with pytest.raises(ScheduleError, match="cover 128 of width"):
        validate(part, schedule, Target())
    facts = Facts({width: 100})
    validate(part, schedule, Target(), facts)
    assert facts.conditions == [128 - width.expr]


@pytest.mark.parametrize("staged", [False, True])
def test_shared_bytes_are_the_lowering_s(staged):
    part = part_of("centre", (40, 4096))
    schedule = schedule_of(part, (40, 4096), {"blocks": 2, "steps": None}, {"threads": 128, "vector": 4, "blocks": 1})
    schedule = replace(schedule, tilings=(schedule.tilings[0], replace(schedule.tilings[1], steps=8)), staged=staged)
    body = lower(suited(part, schedule), schedule, Facts())
    assert shared_bytes(body.nest, schedule) == body.shared_bytes > 0
