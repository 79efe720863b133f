"""Copies and conversions."""

import operator
from functools import reduce

import torch

from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Index
from fx_fuser.ir.tensor import build
from fx_fuser.ir.tensor.nodes import Cast, Constant, Elementwise, Iota, Node
from fx_fuser.ir.tensor.value import Value, apply, iota, positions
from fx_fuser.passes.convert.operands import Scalar
from fx_fuser.passes.convert.registry import Call, aten, prims, rule

_EXACT_IN_FLOAT32 = 2**24
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@rule(
    aten._to_copy, aten.clone, aten.lift_fresh_copy, aten._conj_physical, prims.convert_element_type.default, cheap=True
)
def _convert(call: Call, x: Value, *description: object) -> Value:
    if call.dtype == torch.int64 and (ratio := _exact_ratio(x.node)):
        # Upsampling finds its source as `(arange(n) * 0.5).long()`. As an index map, that needs no bounds check.
        numerator, denominator = ratio
        return iota(x.shape, lambda _: numerator // denominator)
    return x


@rule(aten.copy.default, aten.copy_.default, cheap=True)
def _copy(call: Call, destination: Value, source: Scalar, non_blocking: bool = False) -> Scalar:
    return source


@rule(aten.view.dtype, aten.view_copy.dtype, cheap=True)
def _view_bits(call: Call, x: Value, dtype: torch.dtype) -> Value:
    """Types of different sizes split or join elements along the last axis, lowest bytes first."""
    x = x.to(torch.uint8) if x.dtype == torch.bool else x
    old, new = x.dtype.itemsize, dtype.itemsize
    if old == new:
        return _bitcast(x, dtype)
    bits, integer = _bitcast(x, _INTEGER_OF_SIZE[old]), _INTEGER_OF_SIZE[new]
    if old > new:
        shifts = (positions([old // new], 0) * (8 * new)).to(bits.dtype)
        pieces = apply("bitwise_right_shift", bits.place(x.rank + 1, range(x.rank)), shifts)
        return _bitcast(pieces.to(integer), dtype)
    groups = (bits.to(integer) & (256**old - 1)).reshape([*call.shape, new // old])
    shifted = (apply("bitwise_left_shift", groups.select(x.rank, k), 8 * old * k) for k in range(new // old))
    return _bitcast(reduce(operator.or_, shifted), dtype)


def _bitcast(x: Value, dtype: torch.dtype) -> Value:
    return Value(build.bitcast(x.node, dtype))


def _exact_ratio(node: Node) -> tuple[Index, int] | None:
    """A float that is an index over a power of two and is never negative, if no step on the way to it rounds."""
    steps = []
    while isinstance(node, Elementwise) and node.op.name in ("add", "mul") and isinstance(node.operands[1], Constant):
        steps.append((node.op.name, node.operands[1].value))
        node = node.operands[0]
    if not (isinstance(node, Cast) and node.dtype == torch.float32 and isinstance(node.operands[0], Iota)):
        return None
    numerator, denominator = node.operands[0].value, 1
    for name, number in (("mul", 1), *reversed(steps)):
        if not 0 <= number < _EXACT_IN_FLOAT32:
            return None
        top, bottom = number.as_integer_ratio()
        numerator = numerator * top if name == "mul" else numerator * bottom + top * denominator
        denominator *= bottom
        if not (ix.at_most(0, numerator) and ix.at_most(numerator + denominator, _EXACT_IN_FLOAT32)):
            return None
    return numerator, denominator
