"""A tensor core's operand as a formula on pairs of 16-bit floats, each pair in one register.

Decoding a quantized weight can take longer than reading it. It is nearly always a few bits taken from a word, a product
and a sum, and the GPU does each of those for two weights at once, with the same result.
"""

from dataclasses import dataclass, replace

import torch

from fx_fuser.ir.loop import scalars as sc
from fx_fuser.ir.loop.scalars import Scalar
from fx_fuser.ir.tensor.build import represent

_OPERATORS = {"add": "+", "sub": "-", "mul": "*"}  # `Pairs` in matmul.cuh has these


@dataclass(frozen=True, slots=True)
class Field:
    """An integer that is `width` bits of another from bit `shift` on, plus `bias`.

    `(x >> 4 & 15) - 8` has the source `x`, shift 4, width 4 and bias -8.
    """

    source: Scalar
    shift: int
    width: int
    is_signed: bool
    bias: int = 0

    @property
    def range(self) -> range:
        low = self.bias - (1 << self.width - 1) * self.is_signed
        return range(low, low + (1 << self.width))


Leaf = Scalar | Field


@dataclass(frozen=True, slots=True)
class Formula:
    """C++ with a `{}` for each leaf. The leaves are computed one by one, as any scalar is.

    `(codes & 15).to(bfloat16) * scale` is `({} * {})`, with a field of `codes` and the load of `scale` as its leaves.
    """

    template: str
    leaves: tuple[Leaf, ...]

    @property
    def form(self) -> tuple[object, ...]:
        """What two formulas must share for their leaves to go in the same arrays."""
        return self.template, *(isinstance(x, Field) and (x.width, x.is_signed, x.bias) for x in self.leaves)


def as_leaf(value: Leaf) -> Formula:
    return Formula("{}", (value,))


def formula_of(value: Scalar) -> Formula:
    """The formula that does as much of a bfloat16 or float16 value as it can on pairs."""
    match value:
        case sc.Convert(bitwise=False, operands=(sc.Apply(op=op, dtype=torch.float32) as wide,)) if (
            op.name in _OPERATORS
        ):
            sides = [_narrowed(operand, value.dtype) for operand in wide.operands]
            if sides[0] and sides[1]:
                a, b = formula_of(sides[0]), formula_of(sides[1])
                return Formula(f"({a.template} {_OPERATORS[op.name]} {b.template})", a.leaves + b.leaves)
        case sc.Convert(bitwise=False, operands=(source,)) if _is_integer(source):
            field = field_of(source)
            if (field.width, field.bias) == (8, 0) or (field.width < 8 and -128 <= field.range.start <= 0):
                return as_leaf(field)
    return as_leaf(value)


def field_of(value: Scalar) -> Field:
    """An integer as the narrowest field that its last few ops show it to be. At the worst that is all of itself."""
    bits = torch.iinfo(value.dtype)
    field = _narrower_field(value)
    is_exact = field is not None and bits.min <= field.range.start and field.range.stop - 1 <= bits.max
    return field if field and is_exact else Field(value, 0, bits.bits, value.dtype.is_signed)


def _narrower_field(value: Scalar) -> Field | None:
    if isinstance(value, sc.Convert) and not value.bitwise and _is_integer(value.operands[0]):
        return field_of(value.operands[0])
    if not isinstance(value, sc.Apply) or len(value.operands) != 2 or (number := _constant(value.operands[1])) is None:
        return None
    inner = field_of(value.operands[0])
    match value.op.name:
        case "add" | "sub":
            return replace(inner, bias=inner.bias + (number if value.op.name == "add" else -number))
        case "bitwise_right_shift" if inner.bias == 0 and 0 <= number < inner.width:
            return replace(inner, shift=inner.shift + number, width=inner.width - number)
        case "bitwise_and" if inner.bias == 0 and number > 0 and (number + 1).bit_count() == 1:
            return replace(inner, width=number.bit_length(), is_signed=False) if number < 1 << inner.width else None
    return None


def _constant(value: Scalar) -> int | None:
    if isinstance(value, sc.Convert) and not value.bitwise and _is_integer(value.operands[0]):
        number = _constant(value.operands[0])
        return None if number is None else int(represent(number, value.dtype))
    return int(value.value) if isinstance(value, sc.Const) else None


def _is_integer(value: Scalar) -> bool:
    return not value.dtype.is_floating_point and value.dtype != torch.bool


def _narrowed(wide: Scalar, dtype: torch.dtype) -> Scalar | None:
    """A scalar of the part that equals this float32, and that `dtype` holds exactly."""
    match wide:
        case sc.Convert(bitwise=False, operands=(source,)) if source.dtype == dtype:
            return source
        case sc.Const(value=number) if represent(number, dtype) == number:
            return wide
    return None
