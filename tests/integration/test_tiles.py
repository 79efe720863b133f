"""Large matmuls as kernels of ours, under both feeds. Operands are quarters, so that their sums are exact."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

import fx_fuser
from fx_fuser.runtime.devices import device_of
from fx_fuser.schedule.schedule import Feed
from fx_fuser.target import HOPPER, Target
from tests.support import epilogues, matmuls
from tests.support.epilogues import always_tiled
from tests.support.watching import Watch, assert_close, assert_like_eager, needs_gpu

both_feeds = pytest.mark.parametrize("feed", Feed, ids=lambda feed: feed.name)


@pytest.fixture(autouse=True)
def two_sms(device, monkeypatch):
    """With few SMs a small matmul has several tiles for each block, which the ring and the turns are there for."""
    runs_on = device_of(torch.empty(0, device=device).device)
    if runs_on.target.arch != HOPPER:
        pytest.skip("needs sm_90")
    monkeypatch.setattr(runs_on, "target", Target(sm_count=2))


@pytest.fixture
def quarters(device):
    return lambda *shape, dtype=torch.bfloat16: (torch.randint(-3, 4, shape, device=device) / 4).to(dtype)


def feeds_of(watch):
    return [body.schedule.feed for launch in watch.launches for body in launch.bodies if body.schedule.feed]


def assert_tiled(fn, arguments, *feeds, kernels=1):
    with always_tiled(*feeds):
        watch = assert_like_eager(lambda: (fn, [arguments]))
    assert len(feeds_of(watch)) == kernels and not watch.library_calls and not watch.unfused
    return watch


CASES = {
    "gelu": (epilogues.linear_gelu, (300, 136), (200, 136), (200,)),
    "gate": (epilogues.gate, (140, 72), (72, 72), (72, 72)),
    "gate_of_halves": (matmuls.gate_of_halves, (70, 64), (144, 64), (144,)),
    "interleaved_gate": (epilogues.interleaved_gate, (70, 40), (40, 160)),
    "rope_on_narrow_heads": (epilogues.rotated_heads, (2, 35, 32), (192, 32), (35, 64), (35, 64)),
    "norm_of_each_head": (epilogues.normed_heads, (40, 32), (256, 32), (128,)),
    "low_rank_branch": (epilogues.low_rank_branch, (130, 200), (136, 200), (130, 8), (136, 8)),
    "bias_gradient": (epilogues.gelu_gradient, (150, 24), (24, 96), (150, 96)),
    "row_maximum": (epilogues.nearest, (100, 32), (264, 32), (264,)),
    "logsumexp": (epilogues.logits_and_normalizer, (50, 32), (328, 32)),
    "window_softmax": (epilogues.window_odds, (2, 3, 49, 32), (2, 3, 49, 32), (3, 49, 49)),
}


@both_feeds
@pytest.mark.parametrize("name", CASES)
def test_an_epilogue_shares_the_kernel(name, feed, quarters):
    fn, *shapes = CASES[name]
    assert_tiled(fn, [quarters(*shape) for shape in shapes], feed)


@both_feeds
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_layout_of_the_operands_gives_the_exact_product(feed, dtype, quarters):
    def fn(left, left_turned, right, right_turned):
        return [(a @ b).float() for a in (left, left_turned.mT) for b in (right, right_turned.mT)]

    arguments = [quarters(2, *shape, dtype=dtype) for shape in ((72, 88), (88, 72), (88, 136), (136, 88))]
    with always_tiled(feed):
        results = (watch := Watch()).compile(fn)(*arguments)
    assert feeds_of(watch) == [feed] * 4
    torch.testing.assert_close(results, fn(*arguments), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "shift"), [(49, 49, 32, 0), (33, 70, 131, 0), (20, 68, 36, 0), (24, 32, 40, 1)]
)
def test_threads_feed_operands_that_tma_cannot_take(rows, depth, columns, shift, quarters):
    left = quarters(3 * rows * depth + shift)[shift:].view(3, rows, depth)
    arguments = [left, quarters(1, depth, columns).expand(3, -1, -1)]
    watch = assert_tiled(
        lambda a, b: torch.bmm(a, b).relu(), arguments, kernels=1 + shift
    )  # the aligned one comes first
    assert feeds_of(watch)[-1] is Feed.THREADS


def test_a_weight_that_overflows_l2_is_walked_in_taller_bands(quarters, monkeypatch):
    monkeypatch.setattr(device_of(quarters(0).device), "target", Target(sm_count=2, l2_bytes=256 << 10))
    watch = assert_tiled(lambda x, w: (x @ w).relu(), (quarters(17 * 128 + 5, 16), quarters(16, 3336)), Feed.TMA)
    assert [body.schedule.band for launch in watch.launches for body in launch.bodies] == [16]


def test_one_kernel_serves_any_count_of_rows(quarters):
    weight, bias = quarters(72, 80), quarters(72)
    with always_tiled(Feed.TMA):
        calls = [(quarters(rows, 80), weight, bias) for rows in (257, 300, 129, 511)]
        watch = assert_like_eager(lambda: (epilogues.linear_gelu, calls), dynamic=True)
    assert feeds_of(watch) == [Feed.TMA]


@both_feeds
def test_dropout_in_an_epilogue_draws_what_it_does_after_the_library(feed, quarters):
    def dropped():
        torch.compiler.reset()
        torch.manual_seed(3)
        return (watch := Watch()).compile(lambda x, w: F.dropout(x @ w, 0.25))(x, weight), feeds_of(watch)

    x, weight = quarters(140, 24), quarters(24, 72)
    with always_tiled(feed):
        result, feeds = dropped()
    assert feeds == [feed] and torch.equal(result, dropped()[0])


def test_a_matmul_whose_operand_is_overwritten_reads_the_old_values(quarters):
    def fn(x, weight):
        x += x @ weight

    x, weight = quarters(200, 200), quarters(200, 200)
    with always_tiled():
        assert_like_eager(lambda: (fn, [(x.clone(), weight)]))


def test_two_matmuls_share_no_kernel_if_one_multiplies_the_result_of_the_other(quarters):
    def fn(x, first, second):
        hidden = x @ first
        return hidden + hidden @ second

    x = quarters(40, 32)
    torch._dynamo.mark_dynamic(x, 0)  # rows that may become few keep both matmuls in one segment
    assert_tiled(fn, [x, quarters(32, 32), quarters(32, 32)], kernels=2)


def test_an_epilogue_is_not_redone_as_the_prologue_of_a_matmul_of_few_rows(quarters):
    arguments = [quarters(40, 32), quarters(32, 64), quarters(64, 64)]
    assert_tiled(lambda x, first, second: (x @ first).relu()[:8] @ second, arguments)


def test_training_follows_eager(device):
    def losses(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(32, 96), nn.GELU(), nn.Linear(96, 32)).to(device, torch.bfloat16)
        x, optimizer = torch.randn(80, 32, device=device).bfloat16(), torch.optim.AdamW(model.parameters(), lr=0.01)
        loss_of = wrap(lambda: F.mse_loss(model(x).float(), x.float()))
        for _ in range(5):
            optimizer.zero_grad()
            (loss := loss_of()).backward()
            optimizer.step()
            yield loss.detach().bfloat16()

    with always_tiled():
        assert_close(list(losses((watch := Watch()).compile)), list(losses(lambda fn: fn)))
    assert len(feeds_of(watch)) == 5  # the input needs no gradient


@needs_gpu
def test_a_small_gpt_follows_eagers_loss_curve_for_200_steps():
    def losses(wrap):
        torch.manual_seed(0)
        config = GPT2Config(vocab_size=512, n_embd=256, n_layer=2, n_head=4, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
        model = GPT2LMHeadModel(config).to("cuda", torch.bfloat16)
        run, optimizer = wrap(model), torch.optim.AdamW(model.parameters(), lr=3e-4)
        for _ in range(200):
            ids = (torch.randint(512, (16, 1), device="cuda") + 7 * torch.arange(128, device="cuda")) % 512
            optimizer.zero_grad()
            (loss := run(input_ids=ids, labels=ids, use_cache=False).loss).backward()
            optimizer.step()
            yield float(loss.detach())

    watch = Watch()
    with always_tiled():
        ours, eager = (torch.tensor([*losses(wrap)]) for wrap in (watch.compile, lambda model: model))
    assert len(feeds_of(watch)) >= 8 and eager[-1] < eager[0] / 4
    torch.testing.assert_close(ours, eager, rtol=0.03, atol=0.01)


def test_explain_says_why_the_library_keeps_a_matmul(quarters, monkeypatch):
    def reason(fn, depth=32):
        (call,) = fx_fuser.explain(fn, quarters(24, depth), quarters(depth, 512)).library_calls
        return call.reason

    monkeypatch.setattr("fx_fuser.passes.convert.matmuls.LEAST_TILED", 1)
    assert "µs, against" in reason(lambda x, w: (x @ w).relu(), depth=4096)
    assert "more of a row" in reason(lambda x, w: (x @ w).softmax(1))
    assert "too much arithmetic" in reason(lambda x, w: (x @ w).double().sin().pow(1.7).lgamma())
    assert "scan" in reason(lambda x, w: (x @ w).cumsum(1))
