"""What the ops do with complex operands. Each part is an ordinary value, and a scalar's parts are scalars."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from fx_fuser.definition import boundary

# An op is registered before its complex rule.
from fx_fuser.definition.ops import creation, elementwise, indexing, interface, library, reductions, views  # noqa: F401
from fx_fuser.definition.ops.operands import axes_among, axis_of, common_dtype, common_shape, is_complex, number
from fx_fuser.definition.ops.registry import OPERATIONS, on_complex
from fx_fuser.definition.trace import Host, Trace
from fx_fuser.ir.dtypes import compute_dtype
from fx_fuser.ir.tensor import complex as cx
from fx_fuser.ir.tensor.build import IllFormed, require
from fx_fuser.ir.tensor.complex import Complex
from fx_fuser.ir.tensor.nodes import Constant, Input
from fx_fuser.ir.tensor.value import Value, lift

RealOp = Callable[..., Any]
Named = dict[str, Any]


@dataclass(frozen=True, eq=False)
class _Argument(Complex):
    """A complex tensor that the caller passed, and so one that an output can be written into."""

    memory: Value  # its pairs


def _real(x: Any) -> Any:
    """The real part of a value, or of each in a list."""
    return tuple(map(_real, x)) if isinstance(x, tuple) else x.real if isinstance(x, Complex) else x


def _imag(x: Any) -> Any:
    if isinstance(x, Value):
        return elementwise.like([x], lift(0, x.dtype).expand(x.shape))
    return tuple(map(_imag, x)) if isinstance(x, tuple) else x.imag if isinstance(x, Complex) else x


def _like(operands: Sequence[Value | Complex], result: Value | Complex) -> Any:
    """An op on scalars gives a scalar. A complex result's parts both get its whole shape."""
    wrap = partial(elementwise.like, _real(tuple(operands)))
    return result.map(wrap) if isinstance(result, Complex) else wrap(result)


@on_complex("define_tensor")
def _define_tensor(trace: Trace, define: RealOp, named: Named) -> Complex:
    position, shape, dtype = len(trace.inputs), named["shape"], named["dtype"]
    interface.check_declaration(**{name: x for name, x in named.items() if name != "dtype"})
    if named.get("is_cpu"):
        return _two_arguments(trace, dtype, dtype).map(lambda part: Value(part.node))
    trace.boundary.entries[position] = partial(boundary.as_pairs, shape, dtype)
    pairs = trace.tensor_argument([*shape, 2], dtype.to_real(), is_cpu=False)
    parts = cx.from_pairs(pairs)
    return _Argument(parts.real, parts.imag, pairs)


@on_complex("define_scalar")
def _define_scalar(trace: Trace, define: RealOp, named: Named) -> Complex:
    value, dtype = named.get("value"), named.get("dtype") or torch.complex128
    require(dtype.is_complex, f"{value} is complex, so its dtype must be")
    if value is None:
        return _two_arguments(trace, dtype, None)
    require(isinstance(value, int | float | complex), f"value must be a number or None, not a {type(value).__name__}")
    return Complex(number(value.real, dtype.to_real()), number(value.imag, dtype.to_real()))


def _two_arguments(trace: Trace, dtype: torch.dtype, tensor_dtype: torch.dtype | None) -> Complex:
    trace.boundary.entries[len(trace.inputs)] = partial(boundary.as_two_numbers, tensor_dtype)
    trace.boundary.added += 1
    return Complex(trace.scalar_argument(dtype.to_real()), trace.scalar_argument(dtype.to_real()))


@on_complex("add_output")
def _add_output(trace: Trace, add: RealOp, named: Named) -> None:
    output, into = named["output"], named.get("alias_input")
    if isinstance(into, _Argument) and isinstance(into.memory.node, Input):
        entries, position = trace.boundary.entries, into.memory.node.position
        entries[position] = partial(entries[position], written=True)  # type: ignore[call-arg]
        add(cx.lift_complex(output, into.part_dtype).pairs(), into.memory)
        return
    require(into is None, "a complex output can be written only into one of the definition's complex tensors")
    pairs = output.memory if isinstance(output, _Argument) else output.pairs()
    strides = cx.pair_strides(interface.output_strides(trace, output.real, named.get("stride_order")))
    trace.returns(pairs, strides, lambda result, _: torch.view_as_complex(result), not named.get("stride_order"))


def _elementwise(name: str, formula: Callable[..., Value | Complex]) -> None:
    @on_complex(f"ops.{name}")
    def rule(trace: Trace, real_op: RealOp, named: Named) -> Value | Complex:
        operands = tuple(named.values())
        dtype, shape = compute_dtype(common_dtype(_real(operands))), common_shape(trace, [x.shape for x in operands])
        lifted = [cx.lift_complex(x, dtype).map(lambda part: part.expand(shape)) for x in operands]
        return _like(operands, formula(*lifted))


def _power(base: Complex, exponent: Complex) -> Complex:
    parts = [part.node.value for part in (exponent.real, exponent.imag) if isinstance(part.node, Constant)]
    return base * base if parts == [2, 0] else cx.power(base, exponent)


_FORMULAS: dict[str, Callable[..., Value | Complex]] = {
    **{name: formula for name, formula in cx.FUNCTIONS.items() if f"ops.{name}" in OPERATIONS},
    "sign": cx.sign,
    "abs": cx.absolute,
    "real": lambda z: z.real,
    "imag": lambda z: z.imag,
    "isnan": cx.is_nan,
    "isinf": cx.is_inf,
    "isfinite": lambda z: ~(cx.is_nan(z) | cx.is_inf(z)),
    "isreal": lambda z: z.imag.eq(0),
    "logical_not": lambda z: ~cx.is_nonzero(z),
    "logical_and": lambda a, b: cx.is_nonzero(a) & cx.is_nonzero(b),
    "logical_or": lambda a, b: cx.is_nonzero(a) | cx.is_nonzero(b),
    "add": cx.add,
    "add_alpha": cx.add,
    "sub": lambda a, b: cx.add(a, b, -1),
    "sub_alpha": lambda a, b, alpha: cx.add(a, b, -alpha),
    "mul": Complex.__mul__,
    "div": Complex.__truediv__,
    "truediv": Complex.__truediv__,
    "pow": _power,
    "eq": cx.equal,
    "ne": lambda a, b: ~cx.equal(a, b),
    "lerp": lambda start, end, weight: start + weight * (end - start),
    "addcmul": lambda base, a, b, scale: base + a * (b * scale),
}
for _name, _formula in _FORMULAS.items():
    _elementwise(_name, _formula)


@on_complex("ops.cast")
def _cast(trace: Trace, cast: RealOp, named: Named) -> Value | Complex:
    arg, dtype = named["arg"], named["dtype"]
    if dtype.is_complex:
        return _like([arg], cx.lift_complex(arg, dtype.to_real()))
    return _like([arg], cx.is_nonzero(arg) if dtype == torch.bool else arg.real.to(dtype))


def _partwise(name: str, *data: str, typed_by: str | None = None) -> None:
    """A linear op, which is that op on the real parts of its `data` and again on the imaginary parts.

    Where one parameter gives the result its type, as a tensor does that is padded, `typed_by` names it.
    """

    @on_complex(f"ops.{name}")
    def rule(trace: Trace, real_op: RealOp, named: Named) -> Value | Complex:
        for parameter, x in named.items():
            require(parameter in (*data, "dtype") or not is_complex(x), f"{parameter} cannot be complex")
        if typed_by and named.get(typed_by) is not None:
            require(is_complex(named[typed_by]), f"{typed_by} is real, so the other operands cannot be complex")
        settings = {**named, "dtype": named["dtype"].to_real()} if named.get("dtype") else named
        real, imag = (
            real_op(**{key: part(x) if key in data else x for key, x in settings.items()}) for part in (_real, _imag)
        )
        return Complex(real, imag) if real.dtype.itemsize >= 4 else Complex(real.widen(), imag.widen())


for _name in (
    *("set", "segment_set", "stride_order", "broadcast", "broadcast_in_dim", "expand", "reshape", "permute"),
    *("squeeze", "slice", "select", "triu", "index_select", "gather", "take_along_axis"),
):
    _partwise(_name, "arg")
_partwise("where", "arg1", "arg2")
_partwise("cat", "tensors")
_partwise("cumsum", "arg", "init", typed_by="arg")
_partwise("pad", "arg", "value", typed_by="arg")
_partwise("scatter", "arg", "src", typed_by="arg")
_partwise("index_put_accumulate", "acc", "value", typed_by="acc")
_partwise("sum", "arg", typed_by="dtype")
_partwise("full", "fill_value", typed_by="dtype")


@on_complex("ops.size", "ops.shape", "ops.tensor_sizes")
def _measure(trace: Trace, measure: RealOp, named: Named) -> Host | list[Host]:
    return measure(**{**named, "arg": named["arg"].real})


@on_complex("ops.var", "ops.var_mean")
def _variance(trace: Trace, real_op: RealOp, named: Named) -> Value | tuple[Value, Complex]:
    """The variance is the sum of the parts' variances."""
    real, imag = (real_op(**{**named, "arg": part(named["arg"])}) for part in (_real, _imag))
    return real + imag if isinstance(real, Value) else (real[0] + imag[0], Complex(real[1], imag[1]))


@on_complex("ops.matmul", "ops.linear")
def _product(trace: Trace, multiply: RealOp, named: Named) -> Complex:
    a, b, bias = named["arg1"], named["arg2"], named.get("bias")
    if not all(isinstance(x, Complex) for x in (a, b, a if bias is None else bias)):
        raise IllFormed("its operands must be all complex or all real")
    real_bias, imag_bias = ([], []) if bias is None else ([bias.real], [bias.imag])
    return Complex(
        multiply(a.real, b.real, *real_bias) - multiply(a.imag, b.imag),
        multiply(a.real, b.imag, *imag_bias) + multiply(a.imag, b.real),
    )


@on_complex("ops.prod")
def _prod(trace: Trace, prod: RealOp, named: Named) -> Complex:
    """A library call, since no reducer has two values in its state."""
    arg, dims = named["arg"], named.get("dims")
    dtype = named.get("dtype") or arg.part_dtype.to_complex()
    require(dtype.is_complex, "a product of complex numbers is complex")
    z = cx.lift_complex(arg, dtype.to_real())
    axes = sorted(axes_among(dims, len(z.shape)) if dims else range(len(z.shape)))

    def multiply(x: torch.Tensor) -> torch.Tensor:
        for axis in axes:
            x = x.prod(axis, keepdim=True)
        return x if named.get("keepdim") else x.squeeze(axes)

    return _in_library(trace, multiply, z, prod(**{**named, "arg": z.real, "dtype": None}))


@on_complex("ops.cumprod")
def _cumprod(trace: Trace, cumprod: RealOp, named: Named) -> Complex:
    z, init = named["arg"], named.get("init")
    require(isinstance(z, Complex), "init cannot be complex unless the tensor is")
    products = _in_library(trace, partial(torch.cumprod, dim=axis_of(named["dim"], len(z.shape))), z, z.real)
    return products if init is None else products * init


def _in_library(trace: Trace, function: Callable[[torch.Tensor], torch.Tensor], z: Complex, like: Value) -> Complex:
    def run(device: torch.device, real: torch.Tensor, imag: torch.Tensor) -> list[torch.Tensor]:
        return [torch.view_as_real(function(torch.complex(real.to(device), imag.to(device))))]

    whole = z.map(lambda part: part)
    return cx.from_pairs(trace.call(run, [whole.real, whole.imag], [((*like.shape, 2), like.dtype)])[0])
