"""Generated matmuls of few rows, through torch.compile."""

import pytest
import torch
import torch.nn.functional as F

import fx_fuser
from tests.support import matmuls
from tests.support.watching import Watch, assert_close, assert_like_eager

BF16 = torch.bfloat16


@pytest.fixture
def whole(device):
    """Small whole numbers, whose sums are the same in any order, so that results must equal eager's to the bit."""
    return lambda *shape, dtype=BF16, low=-2, high=3: torch.randint(low, high, shape, device=device).to(dtype)


@pytest.fixture
def randn(device):
    return lambda *shape, dtype=BF16: torch.randn(shape, device=device, dtype=dtype)


def generated(fn, *arguments, launches, exact=True):
    """Run with every matmul in a kernel of ours, and compare with eager."""
    watch, twins = Watch(), [x.clone() for x in arguments]
    got, want = watch.compile(fn, fullgraph=True)(*arguments), fn(*twins)
    if exact:
        torch.testing.assert_close((got, arguments), (want, tuple(twins)), rtol=0, atol=0, equal_nan=True)
    else:
        assert_close((got, arguments), (want, twins))
    assert not watch.unfused and not watch.library_calls
    assert len(watch.launches) == launches
    return watch


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32])
@pytest.mark.parametrize("along_k", [True, False])
@pytest.mark.parametrize(("rows", "width", "depth"), [(1, 72, 512), (5, 37, 203), (16, 200, 328)])
def test_any_shape_layout_and_type(rows, width, depth, along_k, dtype, whole):
    weight = whole(width, depth, dtype=dtype).T if along_k else whole(depth, width, dtype=dtype)
    generated(torch.addmm, whole(width, dtype=dtype), whole(rows, depth, dtype=dtype), weight, launches=1)


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (torch.mv, [(100, 96), (96,)]),
        (torch.dot, [(96,), (96,)]),
        (torch.mm, [(100, 96), (96, 3)]),
        (torch.mm, [(3, 4), (4, 100)]),
        (torch.mm, [(3, 0), (0, 5)]),
        (torch.bmm, [(5, 2, 64), (5, 64, 40)]),
        (lambda c, a, b: torch.baddbmm(c, a, b.mT, beta=0.5, alpha=2), [(1, 24), (3, 9, 64), (3, 24, 64)]),
        (lambda c, a, b: torch.addmv(c / 0, a, b, beta=0), [(40,), (40, 64), (64,)]),
    ],
)
def test_every_op(fn, shapes, whole):
    generated(fn, *(whole(*shape) for shape in shapes), launches=1)


def test_an_infinity_at_the_ragged_end_of_k_stays_one(whole):
    x, weight = whole(2, 72, low=1), whole(24, 72, low=1)
    x[0, -1] = weight[3, -1] = torch.inf
    generated(F.linear, x, weight, launches=1)


def test_a_long_sum_for_few_results_is_split_among_blocks(whole):
    watch = generated(F.linear, whole(2, 1 << 16, low=-1, high=2), whole(8, 1 << 16, low=-1, high=2), launches=2)
    assert watch.launches[0].blocks > 2


@pytest.mark.parametrize("rows", [1, 8])
def test_an_mlp_is_two_launches(rows, randn):
    weights = randn(320, 256) / 16, randn(320, 256) / 16, randn(256, 320) / 16
    generated(matmuls.swiglu_mlp, randn(rows, 256), randn(256), *weights, launches=2, exact=False)


def test_a_layer_norm_is_a_prologue_too(randn):
    def fn(x, gain, bias, weight):
        return F.gelu(F.layer_norm(x, x.shape[-1:], gain, bias) @ weight)

    generated(fn, randn(3, 192), randn(192), randn(192), randn(192, 80) / 16, launches=1, exact=False)


def test_a_gate_of_two_halves(randn):
    generated(matmuls.gate_of_halves, randn(4, 128), randn(96, 128) / 8, randn(96), launches=1, exact=False)


def test_three_projections_share_a_launch_with_their_norm_their_rope_and_the_cache(randn, device):
    weights = randn(256, 128) / 8, randn(64, 128) / 8, randn(64, 128) / 8
    rest = randn(32), randn(32), torch.tensor([5], device=device), randn(2, 2, 9, 32), randn(2, 2, 9, 32)
    generated(matmuls.attention_inputs, randn(2, 128), randn(128), *weights, *rest, launches=1, exact=False)


def test_a_residual_that_is_updated_in_place(whole):
    generated(lambda h, x, w: h.add_(F.linear(x, w)), whole(4, 40), whole(4, 64), whole(40, 64), launches=1)


def test_rows_that_their_own_product_replaces(whole):
    generated(lambda x, w: x.copy_(F.linear(x, w)), whole(4, 64), whole(64, 64), launches=2)


def test_what_is_made_with_the_rows_is_there_before_a_scatter_into_it(whole, device):
    def fn(x, weight, slot, row):
        return F.linear(x * 2, weight), (x + 1).index_put((slot,), row)

    generated(fn, whole(4, 64), whole(40, 64), torch.tensor([2], device=device), whole(1, 64), launches=2)


@pytest.mark.parametrize(
    "finish",
    [
        lambda table, x, slot: (table.index_put((slot,), x), torch.mul(*F.linear(x, table).chunk(2, -1))),
        lambda table, x, slot: table.index_put((slot,), F.linear(x, table)),
        lambda table, x, slot: table.index_put((slot,), (rows := table[:2]) - rows.amax(-1, keepdim=True)),
    ],
    ids=["gate", "product", "reduction"],
)
def test_a_tensor_is_read_before_the_next_scatter_updates_it(finish, whole, device):
    def fn(table, x, first, second):
        return finish(table.index_put((first,), x * 2), x, second)

    arguments = whole(64, 64), whole(2, 64), *torch.tensor([[5, 40], [1, 63]], device=device)
    watch = Watch()
    torch.testing.assert_close(watch.compile(fn)(*arguments), fn(*arguments), rtol=0, atol=0)
    for launch in watch.launches:
        reads = {buffer for part in launch.parts for buffer in part.reads}
        assert reads.isdisjoint(buffer for part in launch.parts for buffer in part.writes)


def test_int8_weights(whole):
    codes = whole(48, 256, dtype=torch.int8, low=-128, high=128)
    generated(matmuls.int8_linear, whole(4, 256), codes, whole(48), launches=1)


def test_int4_weights(whole):
    packed = whole(48, 128, dtype=torch.uint8, low=0, high=256)
    generated(matmuls.int4_linear, whole(2, 256), packed, whole(48, 4, 1), whole(48, 4, 1), launches=1)


def test_int4_weights_in_words(whole):
    words = whole(32, 48, dtype=torch.int32, low=-(2**31), high=2**31)
    generated(matmuls.int4_words_linear, whole(2, 256), words, whole(2, 48), launches=1)


def test_fp8_weights_with_block_scales(whole):
    codes, scale = whole(64, 256, dtype=torch.float8_e4m3fn), whole(2, 2, dtype=torch.float32)
    generated(matmuls.fp8_linear, whole(3, 256), codes, scale, launches=1)


def test_weights_from_a_table(whole):
    generated(
        matmuls.table_linear, whole(1, 128), whole(40, 128, dtype=torch.uint8, low=0, high=16), whole(16), launches=1
    )


def test_chosen_experts_are_not_gathered(randn, device):
    arguments = (
        randn(128),
        torch.tensor([5, 0, 3], device=device),
        randn(3),
        randn(6, 128, 128) / 8,
        randn(6, 128, 64) / 8,
    )
    watch = generated(matmuls.chosen_experts, *arguments, launches=2, exact=False)
    assert max(buffer.span for launch in watch.launches for part in launch.parts for buffer in part.writes) <= 3 * 64


def test_a_symbolic_row_count_crosses_to_the_library_and_back(whole):
    watch, codes, scale = Watch(), whole(48, 64, dtype=torch.int8), whole(48)
    fast = watch.compile(lambda *xs: matmuls.int8_linear(*xs).relu(), dynamic=True)
    for rows in (3, 7, 12, 40, 300, 2):
        x = whole(rows, 64)
        torch.testing.assert_close(fast(x, codes, scale), matmuls.int8_linear(x, codes, scale).relu(), rtol=0, atol=0)
    (segment,) = watch.segments
    assert watch.captures == 1 and {len(variant.program.steps) for variant in segment.variants} == {1, 3}


def test_explain_shows_which_ran(whole):
    few, many = (fx_fuser.explain(lambda x, w: (x @ w).relu(), whole(rows, 64), whole(64, 32)) for rows in (16, 17))
    assert [kernel.scheduler for kernel in few.kernels] == ["few_rows"] and not few.library_calls
    assert [call.op for call in many.library_calls] == ["aten.mm.default"]


def test_exact_math_leaves_every_matmul_to_the_library(randn):
    x, weight = randn(2, 256), randn(64, 256)
    fast = torch.compile(lambda x, w: F.linear(x + 1, w) * 2, backend="fx_fuser", options={"exact_math": True})
    fast(x, weight)
    with torch.profiler.profile() as trace:
        got = fast(x, weight)
    assert torch.equal(got, F.linear(x + 1, weight) * 2) and "aten::mm" in [event.name for event in trace.events()]


def test_training(device):
    def build():
        layers = torch.nn.Sequential(torch.nn.Linear(48, 64), torch.nn.GELU(), torch.nn.Linear(64, 40)).to(device)
        return layers, [(torch.randn(4, 48, device=device, requires_grad=True),)]

    watch = assert_like_eager(build)
    assert [op.__name__ for op in watch.unfused] == ["mm.default"] * 2  # the weights' gradients have many rows
