"""What the schedulers choose, at full size."""

import pytest
import torch
import torch.nn.functional as F

from fx_fuser.ir.facts import Facts
from fx_fuser.schedule.cost import Estimator
from fx_fuser.schedule.schedulers import reduction
from fx_fuser.target import Target
from tests.support import programs
from tests.support.compiling import bodies_of, program_of, tensor


def test_many_column_reductions_fit_a_small_gpu():
    def fn(x, y):
        return [(x * (y == k)[:, None]).var(0) for k in range(10)], x.max(0), x.min(0), x.mean(0)

    small = Target(arch=89, shared_bytes=99 << 10)
    program = program_of(fn, tensor(65536, 4096), tensor(65536, dtype=torch.int64), target=small)
    assert max(launch.kernel.shared_bytes for launch in program.launches) <= small.shared_bytes // 2


def test_a_reduction_of_broadcast_operands_keeps_its_vectors():
    (body,) = bodies_of(program_of(lambda a, b: (a[:, None] - b).square().sum(-1), tensor(8192, 64), tensor(4096, 64)))
    assert body.schedule.tilings[-1].vector == 8


def test_a_few_rows_are_added_to_a_narrow_table_in_place_in_vectors():
    def fn(table, ids, rows):
        table.index_add_(0, ids, rows)

    (body,) = bodies_of(program_of(fn, tensor(65536, 512), tensor(4096, dtype=torch.int64), tensor(4096, 512)))
    assert str(body.part.writes[0]) == "in0" and body.schedule.tilings[-1].vector == 8


def test_under_a_limit_on_registers_a_column_with_many_weights_gets_narrower_vectors():
    def elements(count):
        def fn(x, *weights):
            for weight in weights:
                x = x * weight
            return x.sum(0)

        operands = tensor(65536, 1024), *(tensor(1024) for _ in range(count))
        program = program_of(fn, *operands, choose=lambda problem: next(reduction.propose(problem)))
        return bodies_of(program)[0].schedule.tilings[-1].vector

    assert [elements(count) for count in (1, 5)] == [8, 4]


def test_a_short_row_that_is_stored_has_a_thread_for_each_vector():
    (body,) = bodies_of(program_of(programs.softmax, tensor(1 << 20, 16, dtype=torch.float32)))
    assert body.schedule.tilings[-1].threads == 4


@pytest.mark.parametrize("vectors", range(3, 16))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
def test_four_threads_or_more_share_a_short_row_so_that_a_warp_reads_whole_sectors(vectors, dtype):
    (body,) = bodies_of(program_of(programs.softmax, tensor(1 << 20, vectors * 16 // dtype.itemsize, dtype=dtype)))
    assert body.schedule.tilings[-1].threads >= 4


def test_a_lookup_along_rows_is_not_taken_for_a_transpose():
    (body,) = bodies_of(program_of(lambda x, at: x[:, at], tensor(4096, 2048), tensor(4096, dtype=torch.int64)))
    assert body.schedule.scheduler == "pointwise"


def test_a_row_too_wide_for_the_registers_is_not_reduced_with_its_columns():
    launches = program_of(programs.norm_backward, tensor(4096, 32768), tensor(4096, 32768), tensor(4096, 1)).launches
    rows, columns, _ = (body.schedule for launch in launches for body in launch.bodies)
    assert len(launches) == 3 and rows.staged and not columns.cluster


def test_a_transpose_fills_the_sectors_of_both_its_stores():
    def fn(x):
        narrow = x.to(torch.float8_e4m3fn)
        return narrow, narrow.t().contiguous()

    (body,) = bodies_of(program_of(fn, tensor(8192, 4096)))
    _, rows, cols = body.schedule.tilings
    assert min(rows.vector * 32 // cols.threads, cols.vector * cols.threads) >= 32


def test_a_batch_norm_in_channels_last_is_not_walked_in_bands_of_one_sector():
    def fn(x, other):
        variance, mean = torch.var_mean(x.float(), 0, correction=0)
        return ((x - mean) * variance.rsqrt() + other).relu().to(x.dtype)

    for body in bodies_of(program_of(fn, tensor(9408, 1024), tensor(9408, 1024))):
        columns = body.schedule.tilings[-1]
        assert body.nest.passes == 1 or body.schedule.has_patches or 2 * columns.tile * columns.vector > 32


@pytest.mark.parametrize(
    ("fn", "shape"),
    [
        (lambda x: F.max_pool1d(x, 31, 2, 0, 2), (32, 64, 4096)),
        (lambda x: F.avg_pool2d(x[..., 0], 11, 1), (8, 512, 512, 3)),
        (lambda x: x[:, 0].unfold(0, 30, 1).mean(1), (1 << 20, 2)),
    ],
)
def test_windows_that_overlap_and_have_gaps_take_no_less_than_their_bytes(fn, shape):
    for body in bodies_of(program_of(fn, tensor(*shape, dtype=torch.float32))):
        assert Estimator(body.part, Target(), Facts()).microseconds(body.schedule) > 5


@pytest.mark.parametrize("width", [768, 5120, 16384])
def test_a_norms_backward_keeps_rows_in_flight_in_a_ring(width):
    arguments = tensor(8192, width), tensor(8192, width), tensor(8192, 1)
    first, _ = bodies_of(program_of(programs.norm_backward, *arguments))
    assert first.schedule.stages > 1 and "copy_async" in first.text and first.schedule.blocks <= 3 * 132


def test_short_rows_of_channels_leave_no_thread_idle():
    first, _ = bodies_of(program_of(programs.column_sums, tensor(200704, 144)))
    assert first.schedule.tilings[-1].threads * first.schedule.tilings[-1].vector == 144
