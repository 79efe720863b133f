"""What reaches memory and how often it is read, at full size."""

import pytest
import torch
import torch.nn.functional as F

from fx_fuser.ir.loop import scalars as sc
from fx_fuser.ir.loop.nest import nest_of
from tests.support import programs
from tests.support.compiling import bodies_of, program_of, tensor


def parts_of(fn, *args):
    return [body.part for body in bodies_of(program_of(fn, *args))]


def loads_of(part, position):
    return [load for load in part.find(sc.Load) if str(load.buffer) == f"in{position}"]


def temporaries(parts):
    return {buffer for part in parts for buffer in part.writes if buffer.role == "tmp"}


def test_both_halves_of_a_rotation_are_read_once_with_no_branch():
    (part,) = parts_of(programs.rope, tensor(32, 2048, 128), tensor(2048, 128), tensor(2048, 128))
    assert len(loads_of(part, 0)) == len(part.stores) == 2
    assert not part.find(sc.Test)


def test_a_repeat_walks_its_source():
    (part,) = parts_of(lambda x: x.repeat_interleave(4, dim=1), tensor(2, 8, 4096, 128))
    assert (len(loads_of(part, 0)), len(part.stores)) == (1, 4)


def test_unequal_pieces_are_parts_of_one_launch():
    (launch,) = program_of(programs.cat_and_pad, tensor(8192, 1024), tensor(8192, 496)).launches
    assert [len(body.part.reads) for body in launch.bodies] == [1, 1, 0]
    assert not any(body.part.find(sc.Test) for body in launch.bodies)


def test_a_normalization_and_its_other_outputs_are_one_part():
    def fn(x, skip, weight):
        return programs.rms_norm(x + skip, weight), x + skip

    parts = parts_of(fn, tensor(8192, 4096), tensor(8192, 4096), tensor(4096))
    assert len(parts) == 1 and not temporaries(parts)


def test_a_long_column_is_not_normalized_in_one_block():
    parts = parts_of(lambda x: x - x.mean(0), tensor(1 << 20, 64))
    assert [bool(part.reductions) for part in parts] == [True, True, False]


def test_a_chain_of_shifts_grows_linearly():
    def fn(x):
        for _ in range(24):
            x = x[1:] + x[:-1]
        return x

    parts = parts_of(fn, tensor(1 << 16))
    assert sum(len(part.find(sc.Load)) for part in parts) <= 3 * 24


def test_the_row_sum_of_a_one_hot_takes_no_loop():
    def fn(target, weight):
        return torch.where(torch.arange(50000, device="meta") == target, weight, 0.0).sum(1)

    (part,) = parts_of(fn, tensor(512, 1, dtype=torch.int64), tensor(512, 1, dtype=torch.float32))
    assert not part.reductions and [axis.stop for axis in part.axes] == [512]


def test_a_cache_update_writes_only_its_rows():
    def fn(cache, place, new):
        cache.index_copy_(1, place, new)

    (part,) = parts_of(fn, tensor(8, 4096, 128), tensor(1, dtype=torch.int64), tensor(8, 1, 128))
    assert part.scatters and str(part.writes[0]) == "in0"


def test_a_slice_update_touches_only_the_slice():
    def fn(x):
        x[100:200] += 1

    (part,) = parts_of(fn, tensor(4096, 512))
    assert [axis.stop for axis in part.axes] == [100 * 512] and str(part.writes[0]) == "in0"


def test_an_input_that_is_read_elsewhere_is_written_through_a_temporary():
    def fn(x):
        x.copy_(x.t() + 1)

    parts = parts_of(fn, tensor(512, 512))
    assert [part.writes[0].role for part in parts] == ["tmp", "in"]


def test_equal_parts_share_one_body():
    def fn(*xs):
        return [F.silu(x) for x in xs]

    (launch,) = program_of(fn, *(tensor(1024, 512) for _ in range(40))).launches
    assert len(launch.bodies) == 40 and launch.kernel.source.count("FXF_DEVICE void part") == 1


def test_indices_are_wide_only_where_they_must_be():
    small, large = (program_of(torch.neg, tensor(size)).launches[0].kernel.source for size in (1 << 30, 1 << 32))
    assert "i64" not in small and "const i64 item" in large


def test_readers_of_separate_rows_stay_apart():
    parts = parts_of(lambda x: [row + 1 for row in x.unbind()], tensor(20, 4096))
    assert [len(part.stores) for part in parts] == [1] * 20


def test_a_scan_rounds_its_own_results():
    (part,) = parts_of(programs.running_total, tensor(4096, 4096))
    assert part.scanned and [buffer.dtype for buffer in part.writes] == [torch.bfloat16]


def test_rows_and_columns_of_each_sample_are_reduced_in_one_pass():
    grad, x, rstd = tensor(32, 1024, 1152), tensor(32, 1024, 1152), tensor(32, 1024, 1)
    first, *finishes = parts_of(programs.adaptive_norm_backward, grad, x, rstd)
    assert len(first.reduced) == 2 and all(buffer.role == "tmp" for part in finishes for buffer in part.reads)


def test_a_sum_of_normalized_rows_reads_them_once():
    first, *finishes = parts_of(programs.soft_cross_entropy, tensor(4096, 32000), tensor(4096, 32000))
    assert len(first.reads) == 2 and all(buffer.span <= 4096 for part in finishes for buffer in part.reads)


def test_a_cheap_value_is_not_stored_for_reductions_that_will_merge():
    def fn(grad, x):
        masked = torch.where(x > 0, grad, 0)
        return masked - masked.mean(0) - x * (masked * x).mean(0)

    parts = parts_of(fn, tensor(1 << 18, 256), tensor(1 << 18, 256))
    assert max(buffer.span for buffer in temporaries(parts)) < 1 << 18


def test_writing_every_other_element_takes_no_branch():
    def fn(x, even):
        return x.slice_scatter(even, 1, 0, None, 2)

    (part,) = parts_of(fn, tensor(4096, 512), tensor(4096, 256))
    assert len(part.stores) == 2 and not part.find(sc.Test) and not part.find(sc.Choose)


def test_a_total_shares_the_pass_of_the_column_sums():
    first, *rest = parts_of(lambda g, x: (g.sum(0), (g * x).sum()), tensor(16384, 4096), tensor(16384, 4096))
    assert len(first.reductions) == 2 and all(buffer.role == "tmp" for part in rest for buffer in part.reads)


def test_a_stack_is_summed_as_it_is_written():
    def fn(*heads):
        stacked = torch.stack([x.transpose(1, 2) for x in heads], 2).flatten(2)
        return stacked, stacked.sum((0, 1))

    first, *rest = parts_of(fn, *(tensor(32, 16, 512, 64) for _ in range(3)))
    assert len(first.reads) == 3 and all(buffer.role == "tmp" for part in rest for buffer in part.reads)


def test_a_norm_that_is_quantized_in_blocks_reads_its_rows_once():
    (part,) = parts_of(programs.norm_in_blocks, tensor(8192, 5120), tensor(5120))
    assert nest_of(part).groups and len(loads_of(part, 0)) == 1


def test_short_rows_are_not_cut_into_pieces():
    (part,) = parts_of(lambda a, b: torch.cat((a.relu(), b), -1), tensor(65536, 128), tensor(65536, 24))
    assert len(part.reads) == 2


def test_neighbours_that_share_their_windows_go_to_one_thread():
    def fn(grad, x):
        return torch.ops.aten.avg_pool2d_backward(grad, x, [3, 3], [2, 2], [1, 1], False, True, None)

    grad, x = (tensor(8, 64, n, n).contiguous(memory_format=torch.channels_last) for n in (56, 112))
    (part,) = parts_of(fn, grad, x)
    assert len(part.stores) == len(loads_of(part, 0)) == 4


def test_a_mix_of_activations_that_two_matmuls_take_is_stored_once():
    def fn(a, b, x, y):
        mixed = a * b.sigmoid()
        return x @ mixed, mixed @ y

    program = program_of(fn, tensor(4096, 1024), tensor(4096, 1024), tensor(16, 4096), tensor(1024, 16))
    first, *matmuls = (body.part for body in bodies_of(program))
    assert not first.reductions and all(set(first.reads).isdisjoint(part.reads) for part in matmuls)


def test_a_masked_weight_that_two_matmuls_share_is_not_stored():
    def fn(weight, mask, x, y):
        masked = weight * mask
        return x @ masked.T, y @ masked.T

    square, rows = (4096, 4096), (4, 4096)
    assert (
        len(program_of(fn, tensor(*square), tensor(*square, dtype=torch.bool), tensor(*rows), tensor(*rows)).steps) == 1
    )


def test_a_stencil_keeps_its_edges():
    def fn(x):
        edged = torch.nn.functional.pad(x, (0, 0, 1, 1))
        return edged[:, :-2] + edged[:, 2:] + x

    assert len(parts_of(fn, tensor(4096, 28, 512))) == 1


@pytest.mark.parametrize(("height", "width", "points"), [(28, 64, 16), (49, 197, 7), (75, 100, 12), (49, 64, 8)])
def test_a_thread_takes_several_rows_of_a_stencil_unless_they_make_too_many_points(height, width, points):
    def fn(x):
        edged = torch.nn.functional.pad(x, (1, 1, 1, 1))
        return edged[:, :-2, 1:-1] + edged[:, 2:, 1:-1] + edged[:, 1:-1, :-2] + edged[:, 1:-1, 2:] + x

    (part,) = parts_of(fn, tensor(4096, height, width))
    assert len(part.stores) == points
