"""Reading an op's arguments, and bringing its operands to one shape and one dtype.

The modules that define ops postpone their annotations, so an annotation's text picks the reader of its parameter.
"""

import ast
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import torch

from fx_fuser.definition.trace import Host, Trace, Unsigned
from fx_fuser.ir import index as ix
from fx_fuser.ir.dtypes import C_NAMES, compute_dtype, dtype_name
from fx_fuser.ir.index import Index, Shape
from fx_fuser.ir.ops import Kind
from fx_fuser.ir.tensor import build
from fx_fuser.ir.tensor.build import IllFormed, require
from fx_fuser.ir.tensor.complex import Complex
from fx_fuser.ir.tensor.compound import Standing, promote
from fx_fuser.ir.tensor.nodes import Cast, Constant, Elementwise, Input, Iota, Node, Where
from fx_fuser.ir.tensor.value import Value, lift
from fx_fuser.script.datatype import DataType

Tensor: TypeAlias = Value
Operand: TypeAlias = Value  # a tensor, a scalar or a Python number
Seed: TypeAlias = Value  # a tensor, which may be `Unsigned`
Moved: TypeAlias = Value  # an operand as the very object that its statement gave, which may be `Unsigned`
StoredType: TypeAlias = torch.dtype  # which may be `UInt64`
Dims: TypeAlias = Sequence[int]  # one will do for a list of one

_NUMBER_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
_CARRIED = (torch.complex64, torch.complex128, torch.uint64)  # in types that kernels do have
_DIVISIONS = ("trunc_divide", "fmod", "remainder")
_WITH_UNSIGNED = {"Seed": "Tensor", "Moved": "Operand", "StoredType": "torch.dtype"}


class WrongKind(IllFormed):
    """The arguments do not fit a signature."""


def is_complex(x: object) -> bool:
    """Whether an argument that has been read is a complex value or dtype, or a list that holds one."""
    if isinstance(x, tuple):
        return any(map(is_complex, x))
    return isinstance(x, Complex | complex) or (isinstance(x, torch.dtype) and x.is_complex)


def is_declared_unsigned(trace: Trace, x: object) -> bool:
    """Whether it is `UInt64`, or an argument of that type. A seed that attention has just made may serve as `Int`."""
    return x is DataType.UInt64 or (isinstance(x, Unsigned) and x.node in trace.tensors)


def read(trace: Trace, name: str, annotation: str, value: object) -> Any:
    kind = annotation.removesuffix(" | None")
    if kind != annotation and (value is None or value is DataType.Null):
        return None
    if kind == "Dims" and isinstance(value, int):
        value = [value]
    kind = {"Dims": "Sequence[int]", "Shape": "Sequence[Index]"}.get(kind, kind)
    if kind.startswith("Sequence["):
        if not isinstance(value, list):
            raise WrongKind(f"{name} must be a list, not {_describe(value)}")
        return tuple(read(trace, f"each of {name}", kind[len("Sequence[") : -1], item) for item in value)
    kind, takes_unsigned = _WITH_UNSIGNED.get(kind, kind), kind in _WITH_UNSIGNED
    match kind, value:
        case "object", _:
            return value
        case _ if not takes_unsigned and is_declared_unsigned(trace, value):
            raise IllFormed("UInt64 is supported only for attention's seed and offset")
        case "Tensor" | "Host" | "Operand", Complex():
            real, imag = (read(trace, name, kind, part) for part in (value.real, value.imag))
            return replace(value, real=real, imag=imag)
        case "Operand" | "Host", complex():
            return Complex(number(value.real), number(value.imag))
        case "Tensor", Value() if not isinstance(value, Host):
            return trace.current(value)
        case "Host", Host():
            return value
        case "Operand", Value():
            return value if takes_unsigned else trace.current(value)
        case "Operand" | "Host", bool() | int() | float():
            return number(value)
        case "Index", Host() if Kind.of(value.dtype) == Kind.INT:
            return trace.sizes.settled(_size(trace, value.node))
        case "Index", Host() if value.dtype.is_floating_point:
            return _computed_size(trace, value.node)
        case "int", int() if abs(value) > torch.iinfo(torch.int64).max:
            raise WrongKind(f"{name} must fit in 64 bits, and {value} does not")
        case ("Index" | "int", int()) | ("bool", int()) | ("float", int() | float()) | ("str", str()):
            return value
        case "int" | "bool", Host(node=Constant(value=int() as constant)):
            return constant
        case "torch.dtype", DataType(value=dtype):
            require(dtype in C_NAMES or dtype in _CARRIED, f"{value!r} is not supported")
            return dtype
    wanted = {"Operand": "a tensor or a scalar", "Host": "a scalar", "Index": "an integer", "torch.dtype": "a DataType"}
    raise WrongKind(f"{name} must be {wanted.get(kind) or f'of type {kind}'}, not {_describe(value)}")


def number(value: bool | int | float, dtype: torch.dtype | None = None) -> Host:
    natural = next(dtype for kind, dtype in _NUMBER_TYPES.items() if isinstance(value, kind))
    return Host(build.constant(value, dtype or natural))


def scalar_of(size: Index) -> Host:
    return Host(lift(size, torch.int64).node)


def _describe(value: object) -> str:
    if isinstance(value, Complex):
        return f"a complex {'scalar' if isinstance(value.real, Host) else 'tensor'}"
    if isinstance(value, Value):
        return f"a {dtype_name(value.dtype)} {'scalar' if isinstance(value, Host) else 'tensor'}"
    return "a list" if isinstance(value, list) else repr(value)


def _size(trace: Trace, node: Node) -> Index:
    """An integer scalar as a term of the index algebra."""
    sizes = trace.sizes
    match node:
        case Constant(value=int() as value) | Iota(value=value):
            return value
        case Input(position=position):
            return trace.size_argument(position)
        case Cast(operands=(source,)) if Kind.of(source.dtype) == Kind.INT:
            return _size(trace, source)
        case Elementwise(op=op) if op.name in ("add", "sub", "mul", "neg"):
            return getattr(operator, op.name)(*(_size(trace, operand) for operand in node.operands))
        case Elementwise(op=op, operands=(left, right)) if op.name in ("minimum", "maximum", *_DIVISIONS):
            a, b = _size(trace, left), _size(trace, right)
            if op.name in ("minimum", "maximum"):
                return getattr(ix, op.name)(a, b)
            require(not sizes.below(a, 0) and not sizes.below(b, 1), "a size cannot divide with negative numbers")
            return a // b if op.name == "trunc_divide" else a % b
    return _computed_size(trace, node)


def _computed_size(trace: Trace, node: Node) -> Index:
    """A float is cut to an integer, unless rounding has left it just short of one, as it does `41 * (1 / 41)`."""
    if (computed := _on_host(trace, node)) is None:
        return trace.open_size(node)
    size = computed.item()
    require(math.isfinite(size), f"a size must be finite, not {size}")
    return round(size) if math.isclose(size, round(size), rel_tol=1e-6) else int(size)


def _on_host(trace: Trace, node: Node) -> torch.Tensor | None:
    """The value of a scalar that the index algebra cannot express, or None while the definition is being written.

    It becomes a constant, and so do the sizes that it is computed from.
    """
    operands = [_on_host(trace, operand) for operand in node.operands]
    known = [operand for operand in operands if operand is not None]
    if len(known) < len(operands):
        return None
    number: object
    match node:
        case Constant(value=value):
            number = value
        case Iota(value=size):
            number = trace.sizes.fixed(size)
        case Input(position=position):
            number = trace.value_of_argument(position)
        case Elementwise(op=op):
            require(op.name not in _DIVISIONS or bool(known[1]), "a size cannot be divided by zero")
            return op.reference(*known)
        case Where():
            return known[1] if known[0] else known[2]
        case _:
            return known[0].to(node.dtype)
    return torch.tensor(number, dtype=node.dtype, device="cpu") if isinstance(number, int | float) else None


_ARITHMETIC: dict[object, Callable[..., Index]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    "min": ix.minimum,
    "max": ix.maximum,
}


def formula(text: object, names: dict[str, Index]) -> Index:
    """The index that a text such as `"4 * d0 + s1 // 2"` spells. It is parsed, never executed."""

    def value_of(tree: ast.expr) -> Index:
        match tree:
            case ast.Constant(value=int() as value):
                return value
            case ast.Name(id=name) if name in names:
                return names[name]
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -value_of(operand)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _ARITHMETIC:
                return _ARITHMETIC[type(op)](value_of(left), value_of(right))
            case ast.Call(func=ast.Name(id="min" | "max" as name), args=[left, right]):
                return _ARITHMETIC[name](value_of(left), value_of(right))
        raise IllFormed(f"{ast.unparse(tree)} means nothing in the formula {text!r}")

    try:
        return value_of(ast.parse(str(text), mode="eval").body)
    except SyntaxError:
        raise IllFormed(f"{text!r} is not a formula") from None


def axis_of(dim: int, rank: int) -> int:
    require(-rank <= dim < rank, f"there is no axis {dim} among {rank}")
    return dim % rank


def axes_among(dims: Sequence[int], rank: int) -> list[int]:
    axes = [axis_of(dim, rank) for dim in dims]
    require(len(set(axes)) == len(axes), f"{list(dims)} names an axis twice")
    return axes


def require_floats(*operands: Value) -> None:
    dtypes = [x.dtype for x in operands]
    alike = len(set(dtypes)) == 1 and dtypes[0].is_floating_point and dtypes[0].itemsize > 1
    require(alike, f"it takes floats of one type, not {' and '.join(map(dtype_name, dtypes))}")


def checked_shape(trace: Trace, shape: Sequence[Index]) -> Shape:
    require(not any(trace.sizes.below(size, 0) for size in shape), f"{list(shape)} is not a shape")
    return tuple(shape)


def expanded(trace: Trace, x: Value, shape: Sequence[Index]) -> Value:
    """`x` repeated along its axes of one element, and along new ones in front."""
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    fits = x.rank <= len(shape) and all(old == 1 or trace.sizes.equate(old, new) for old, new in pairs)
    require(fits, f"cannot broadcast shape {list(x.shape)} to {list(shape)}")
    return x.expand(shape)


def common_shape(trace: Trace, shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    result: list[Index] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if 1 not in (size, result[axis]) and not trace.sizes.equate(size, result[axis]):
                raise IllFormed(f"shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast")
            if result[axis] == 1 or (size != 1 and isinstance(size, int)):
                result[axis] = size
    return tuple(result)


def common_dtype(operands: Sequence[Value]) -> torch.dtype:
    """PyTorch's rule, except that a scalar keeps its own width: an integer tensor plus a `Double` is `Double`."""
    tiers = [
        Standing.NUMBER if isinstance(x, Host) else Standing.TENSOR if x.rank else Standing.ZERO_DIM for x in operands
    ]
    dtypes = [x.dtype for x in operands]
    if len(set(dtypes)) > 1:  # PyTorch refuses to promote the 8-bit floats
        dtypes = [compute_dtype(dtype) if dtype.itemsize == 1 else dtype for dtype in dtypes]
    return promote(list(zip(dtypes, tiers, strict=True)))
