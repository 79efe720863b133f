"""Scheduling by hand."""

from dataclasses import replace

import pytest
import torch

from fx_fuser.schedule.validate import ScheduleError
from tests.support.defining import define


def add_the_total_back(fd, vector, matrix):
    spread = fd.ops.broadcast_in_dim(vector, matrix.shape(), [1])
    total = fd.ops.sum(spread + matrix)
    return spread + total, matrix + total


def row_sums(fd, x):
    return [fd.ops.sum(x, [1])]


def merged(loops):
    while len(loops.extents) > 1:
        loops = loops.merge(0)
    return loops


def two_blocks(loops, to):
    pieces = merged(loops).split(0, 4).split(0, 256).split(0, 2)
    return pieces.bind(0, to).unroll(1).bind(2, "threads").vectorize(3)


@pytest.fixture
def operands(device):
    return [torch.randint(-8, 9, shape, device=device).float() for shape in ((64,), (64, 64))]


def test_a_reduction_over_two_blocks_of_256_threads_that_keep_8_values(operands, device):
    if device == "cuda" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("this GPU has no clusters")
    vector, matrix = operands
    fd, total = define(add_the_total_back, *operands), (vector + matrix).sum()

    def schedule(loops):
        return two_blocks(loops, "cluster")

    torch.testing.assert_close(fd.execute(operands, schedule=schedule), [vector.expand(64, 64) + total, matrix + total])
    (launch,) = fd.launches_for(operands, schedule)
    assert (launch.blocks, launch.kernel.cluster, launch.kernel.threads) == (2, 2, 256)
    assert "2 blocks x 2 unrolled x 256 threads x 4 elements" in fd.last_cuda_code()


def test_a_reduction_over_the_grid_is_finished_by_a_second_launch(operands):
    fd = define(lambda fd, vector, matrix: [fd.ops.sum(vector + matrix)], *operands)

    def schedule(loops):
        return two_blocks(loops, "grid")

    torch.testing.assert_close(fd.execute(operands, schedule=schedule), [(operands[0] + operands[1]).sum()])
    assert [launch.blocks for launch in fd.launches_for(operands, schedule)] == [2, 1]


def test_reordering_picks_the_axis_that_neighbouring_threads_walk(device):
    x = torch.randn(70, 50, device=device)
    fd = define(row_sums, x)

    def schedule(loops):
        return loops.reorder(1, 0).split(1, 32).bind(1, "grid").bind(2, "threads").split(0, 3).unroll(1)

    torch.testing.assert_close(fd.execute([x], schedule=schedule), [x.sum(1)])
    assert [str(tiling) for tiling in fd.schedules_for([x], schedule)[0].tilings] == [
        "[50] as 17 steps x 3 unrolled",
        "[70] as 3 blocks x 32 threads",
    ]


def test_a_kernels_own_schedule_can_be_edited(device):
    x = torch.randn(3000, device=device)
    fd = define(lambda fd, x: [x * x], x)

    def schedule(loops):
        return replace(loops.default, tilings=tuple(replace(t, threads=32) for t in loops.default.tilings))

    torch.testing.assert_close(fd.execute([x], schedule=schedule), [x * x])
    assert fd.launches_for([x], schedule)[0].kernel.threads == 32
    assert fd.launches_for([x], lambda loops: None)[0].kernel.threads != 32


def edited(schedule, rows=None, cols=None, **fields):
    first, last = schedule.tilings
    return replace(schedule, tilings=(replace(first, **rows or {}), replace(last, **cols or {})), **fields)


# Each edit of a softmax's schedule, with text that only the edited kernel has. A row has 1024 float32 elements.
IN_STEPS = {"vector": 4, "threads": 64, "unroll": 1, "steps": 4}
EDITS = {
    "scheduler": ({"scheduler": "mine"}, "Schedule: mine"),
    "vector": ({"cols": {"vector": 2, "threads": 512, "unroll": 1}}, "load<2>"),
    "threads and unroll": ({"cols": {"threads": 32, "unroll": 8}}, "col_u < 8"),
    "steps": ({"cols": IN_STEPS}, "4 steps x 64 threads"),
    "peel": ({"cols": {"peel": 0}}, "edges peeled"),
    "staged": ({"cols": IN_STEPS, "staged": True}, "copy_async"),
    "blocks and cluster": ({"cols": {"threads": 128, "unroll": 1, "blocks": 2}, "cluster": True}, "sync_cluster"),
    "recompute": ({"recompute": True}, ", recompute"),
    "prefetch": ({"rows": {"blocks": 2, "steps": None}, "prefetch": True}, ", prefetch"),
    "backwards": ({"backwards": True}, ", backwards"),
    "occupancy": ({"occupancy": 2}, "__launch_bounds__(256, 2)"),
}


@pytest.mark.parametrize("field", EDITS)
def test_each_public_field_of_the_default_schedule_can_be_replaced(field, device):
    fields, trace = EDITS[field]
    if "cluster" in fields and device == "cuda" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("this GPU has no clusters")

    def softmax(fd, x):
        weights = fd.ops.exp(x - fd.ops.max(x, [1], keepdim=True))
        return [weights / fd.ops.sum(weights, [1], keepdim=True)]

    x = torch.randn(6, 1024, device=device)
    fd = define(softmax, x)
    torch.testing.assert_close(fd.execute([x], schedule=lambda loops: edited(loops.default, **fields)), [x.softmax(1)])
    assert trace in fd.last_cuda_code()
    assert trace not in fd.launches_for([x], lambda loops: None)[0].kernel.source


def test_the_axes_of_a_default_tiling_can_be_reordered(device):
    x, bias = torch.randn(6, 10, device=device), torch.randn(10, device=device)
    fd = define(lambda fd, x, bias: [x + bias], x, bias)

    def schedule(loops):
        (tiling,) = loops.default.tilings
        return replace(loops.default, tilings=(replace(tiling, axes=tiling.axes[::-1], vector=1),))

    torch.testing.assert_close(fd.execute([x, bias], schedule=schedule), [x + bias])
    assert "item: [10, 6]" in fd.last_cuda_code()


@pytest.mark.parametrize(
    ("schedule", "reason"),
    [
        (lambda loops: loops.merge(0), "only one of them is reduced"),
        (lambda loops: loops.split(1, 2).merge(1), "merged before they are split"),
        (lambda loops: loops.split(1, 0), "positive integer"),
        (lambda loops: loops.split(1, 32).split(2, 5), "5 must divide"),
        (lambda loops: loops.split(2, 4), "there is no loop 2"),
        (lambda loops: loops.reorder(0, 0), "each of 2 loops once"),
        (lambda loops: loops.bind(0, "warp"), "not 'warp'"),
        (lambda loops: loops.bind(0, "cluster"), "only a reduced loop"),
        (lambda loops: loops.split(1, 32).vectorize(1).bind(2, "threads"), "from the outside in"),
        (lambda loops: loops.bind(0, "threads").bind(1, "threads"), "at most 1024 threads"),
        (lambda loops: loops.bind(0, "threads").split(1, 4).vectorize(2), "vectors of 4 do not divide 50"),
        (lambda loops: 7, "not a int"),
    ],
)
def test_a_schedule_that_cannot_be_right_is_refused(schedule, reason, device, monkeypatch):
    monkeypatch.setenv("FX_FUSER_STRICT", "0")
    x = torch.randn(64, 50, device=device)
    with pytest.raises(ScheduleError, match=reason):
        define(row_sums, x).execute([x], schedule=schedule)


def test_a_row_that_is_used_again_cannot_leave_its_cluster(operands):
    with pytest.raises(ScheduleError, match="must stay in one block or cluster"):
        define(add_the_total_back, *operands).execute(operands, schedule=lambda loops: two_blocks(loops, "grid"))
