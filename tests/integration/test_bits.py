"""Ops that are not compound give eager's very bits."""

import pytest
import torch

from tests.support.watching import needs_gpu


def each(names, arity):
    def on_first_operands(op):
        return lambda *operands: op(*operands[:arity])

    return {name: on_first_operands(getattr(torch, name)) for name in names.split()}


FAMILIES = {
    "unary": each("abs neg sign reciprocal sqrt rsqrt square floor ceil trunc round frac relu nan_to_num", 1),
    "exponential": each("exp exp2 expm1 log log2 log10 log1p sigmoid erf erfc erfinv", 1),
    "trigonometric": each("sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh deg2rad rad2deg", 1),
    "binary": each("add sub mul div pow fmod remainder floor_divide atan2 hypot copysign nextafter eq lt", 2),
    "ternary": each("addcmul addcdiv lerp", 3)
    | {
        "add with alpha": lambda a, b, c: torch.add(a, b, alpha=0.3),
        "sub with alpha": lambda a, b, c: torch.sub(a, b, alpha=0.3),
        "addcmul with value": lambda a, b, c: torch.addcmul(a, b, c, value=0.3),
        # Dynamo itself takes `torch.addcdiv` with a value apart, into three ops that each round.
        "addcdiv with value": lambda a, b, c: torch.ops.aten.addcdiv.default(a, b, c, value=0.3),
        "lerp by a number": lambda a, b, c: torch.lerp(a, b, 0.1),
        "two roundings": lambda a, b, c: a * b + c,
        "where": lambda a, b, c: torch.where(a > b, c, 0.1),
    },
    "with_numbers": {
        "add": lambda a, b, c: a + 0.1,
        "subtract from": lambda a, b, c: 0.1 - a,
        "multiply": lambda a, b, c: a * 0.1,
        # The reciprocal of 0.001 depends on whether it is taken in float32 or in float64.
        "divide": lambda a, b, c: a / 0.001,
        "divide and truncate": lambda a, b, c: torch.div(a, 0.001, rounding_mode="trunc"),
        "divide by an integer": lambda a, b, c: a / 13,
        "divide into": lambda a, b, c: 0.3 / a,
        "remainder": lambda a, b, c: a % 0.3,
        "compare": lambda a, b, c: a >= 0.1,
        "clamp": lambda a, b, c: a.clamp(-0.3, 0.7),
        "cube": lambda a, b, c: a**3,
        "root": lambda a, b, c: a**0.5,
        "power": lambda a, b, c: a**1.7,
    },
}


def operand(dtype):
    """Every 16-bit pattern or as many of 32 bits, and as many everyday values, shuffled."""
    if dtype.itemsize == 2:
        patterns = torch.arange(2**16).to(torch.int16)
    else:
        patterns = torch.randint(-(2**31), 2**31, (2**16,), dtype=torch.int32)
    values = torch.cat([patterns.view(dtype), (torch.randn(2**16) * 2).to(dtype)])
    return values[torch.randperm(len(values))].cuda()


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_pointwise_ops_match_eager_bit_for_bit(family, dtype, watch):
    ops, operands = FAMILIES[family], [operand(dtype) for _ in range(3)]

    def run_all(*operands):
        return [op(*operands) for op in ops.values()]

    differences = {}
    for name, got, want in zip(ops, watch.compile(run_all, fullgraph=True)(*operands), run_all(*operands), strict=True):
        same = ((got == want) & (got.signbit() == want.signbit())) | (got.isnan() & want.isnan())
        if wrong := (~same).nonzero().flatten().tolist():
            example = [x[wrong[0]].item() for x in (*operands, got, want)]
            differences[name] = f"{len(wrong)} differ, such as (a, b, c, got, want) = {example}"
    watch.assert_fused()
    assert not differences, "\n".join(f"{name}: {text}" for name, text in differences.items())


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("source", [torch.uint8, torch.bool, torch.bfloat16, torch.float32, torch.int64], ids=str)
def test_bit_casts_between_sizes(source, dynamic, device, watch):
    def fn(x):
        views = [x.flip(0).view(dtype) for dtype in (torch.int8, torch.int16, torch.int32, torch.int64)]
        return [view + 1 for view in views]

    x = (
        torch.randint(2 if source == torch.bool else 256, (5, 64), dtype=torch.uint8, device=device)
        .view(source)
        .clone()
    )
    torch.testing.assert_close(watch.compile(fn, dynamic=dynamic)(x), fn(x), rtol=0, atol=0)
    watch.assert_fused()
