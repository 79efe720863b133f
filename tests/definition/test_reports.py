"""The kinds of program in nvFuser's public bug reports: their results, and their kernels at full size."""

from pathlib import Path

import expecttest
import pytest
import torch

from fx_fuser import DataType
from fx_fuser.definition.errors import DefinitionError
from tests.support.defining import define, run

GOLDEN = Path(__file__).parents[1] / "golden" / "definition"
BFloat16, Float = DataType.BFloat16, DataType.Float


def repeat_heads(ops, x, times):
    batch, heads, tokens, width = x.shape()
    spread = ops.broadcast_in_dim(x, [batch, heads, times, tokens, width], [0, 1, 3, 4])
    return ops.stride_order(ops.reshape(spread, [batch, heads * times, tokens, width]), [3, 2, 1, 0])


def split_heads(ops, x):
    return ops.permute(ops.reshape(x, [1, x.size(-2), -1, 128]), [0, 2, 1, 3])


def head_sums(fd, keys, values):
    grouped = fd.ops.reshape(keys, [2, 8, 4, keys.size(2), 128])
    return [fd.ops.cast(fd.ops.sum(fd.ops.cast(x, Float), [2]), BFloat16) for x in (grouped, values)]


def head_sums_inputs(make, tokens):
    return [make(2, 32, tokens, 128), make(2, 8, 4, tokens, 128)]


def repeated_values(fd, values, frequencies, positions):
    ops = fd.ops
    columns = ops.cast(ops.broadcast(frequencies, [True, False, True]), Float)
    rows = ops.cast(ops.broadcast(positions, [False, True, False]), Float)
    return columns, rows, repeat_heads(ops, split_heads(ops, values), 4)


def repeated_values_inputs(make, tokens):
    return [make(1, tokens, 1024), make(64), (make(1, tokens) * 100).long()]


def rope_with_dropout(fd, query, key, sin, cos, base, update, seed, offset):
    ops = fd.ops

    def rotate(x):
        front, back = (ops.slice(x, [0, 0, 0, at], [1, x.size(1), x.size(2), at + 64]) for at in (0, 64))
        return ops.cast(x * cos + ops.cat([ops.cast(-back, BFloat16), front], -1) * sin, BFloat16)

    kept = ops.uniform(0.0, 1.0, base.shape(), rng_seed=seed, rng_offset=offset, dtype=BFloat16) < 0.9
    value, key = split_heads(ops, ops.cast(base + update * kept, BFloat16)), rotate(key)
    query = ops.stride_order(rotate(query), [3, 2, 1, 0])
    return value, key, repeat_heads(ops, value, 7), repeat_heads(ops, key, 7), query


def rope_with_dropout_inputs(make, tokens):
    heads = [make(1, tokens, count, 128).transpose(1, 2) for count in (28, 4)]
    angles = [make(1, 128, tokens).transpose(1, 2) for _ in range(2)]
    return [*heads, *angles, make(1, tokens, 512), make(tokens, 512).abs() + 1, 2**50 + 1, 12]


def masked_deviation(fd, x, mask, fill, count):
    mean = fd.ops.sum(fd.ops.where(mask, x, fill)) / fd.ops.cast(count, Float)
    return [fd.ops.sqrt(fd.ops.sum(fd.ops.where(mask, (x - mean) ** 2, fill)))]


def masked_deviation_inputs(make, size):
    return [make(size, size, size).float(), make(size, size, 1) > 0, make().float().abs(), make(1, 1, 1).long() * 0 + 7]


@pytest.fixture
def make(device):
    return lambda *shape: torch.randn(shape, dtype=torch.bfloat16, device=device)


def test_sums_over_groups_of_heads(make):
    keys, values = inputs = head_sums_inputs(make, 3)
    expected = [x.view_as(values).float().sum(2).bfloat16() for x in (keys, values)]
    torch.testing.assert_close(run(head_sums, *inputs), expected)


def test_repeated_heads_beside_small_casts(make):
    values, frequencies, positions = inputs = repeated_values_inputs(make, 5)
    heads = values.view(1, 5, 8, 128).transpose(1, 2).repeat_interleave(4, 1)
    expected = [frequencies[None, :, None].float(), positions[:, None].float(), heads]
    torch.testing.assert_close(run(repeated_values, *inputs), expected)


def test_rope_beside_dropout_and_repeated_heads(make):
    query, key, sin, cos, base, update, *_ = inputs = rope_with_dropout_inputs(make, 8)
    outputs = run(rope_with_dropout, *inputs)

    def rotate(x):
        return (x.float() * cos + torch.cat([-x[..., 64:], x[..., :64]], -1).float() * sin).bfloat16()

    kept = outputs[0].transpose(1, 2).flatten(2) != base
    assert kept.float().mean().item() == pytest.approx(0.9, abs=0.02)
    value = (base + update * kept).view(1, 8, 4, 128).transpose(1, 2)
    repeated = [x.repeat_interleave(7, 1) for x in (value, rotate(key))]
    torch.testing.assert_close(outputs, [value, rotate(key), *repeated, rotate(query)])
    assert all(x.is_contiguous() for x in outputs[2:])


def test_a_masked_deviation(make):
    x, mask, fill, count = inputs = masked_deviation_inputs(make, 5)
    mean = x.where(mask, fill).sum() / count
    torch.testing.assert_close(run(masked_deviation, *inputs), [((x - mean) ** 2).where(mask, fill).sum().sqrt()])


def test_a_quotient_by_reciprocal_is_a_float_that_bitwise_and_refuses():
    integers = torch.arange(4)
    with pytest.raises(DefinitionError, match=r"bitwise_and.*float32"):
        define(lambda fd, a, b: [a * fd.ops.reciprocal(b) & 15], integers, integers)


@pytest.mark.parametrize(
    ("write", "make_inputs", "size"),
    [
        (head_sums, head_sums_inputs, 8192),
        (repeated_values, repeated_values_inputs, 128000),
        (rope_with_dropout, rope_with_dropout_inputs, 4096),
        (masked_deviation, masked_deviation_inputs, 5),
    ],
    ids=lambda value: getattr(value, "__name__", "").removesuffix("_inputs") if callable(value) else "",
)
def test_kernels_at_full_size(write, make_inputs, size, monkeypatch):
    """Planned for the default target on any machine. EXPECTTEST_ACCEPT=1 rewrites the files."""
    monkeypatch.setenv("FX_FUSER_EMULATE", "1")
    inputs = make_inputs(lambda *shape: torch.empty(shape, dtype=torch.bfloat16, device="meta"), size)
    fd = define(write, *inputs)
    assert len(fd.launches_for(inputs)) <= 2
    source, golden = fd.cuda_code_for(inputs), GOLDEN / f"{write.__name__}.cu"
    if expecttest.ACCEPT:
        golden.write_text(source)
    assert source == golden.read_text()
