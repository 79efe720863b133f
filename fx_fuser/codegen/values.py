"""Scalars as named C++ values, each placed in the outermost loop that can hold it."""

import math
import struct
from collections.abc import Sequence

import torch

from fx_fuser.codegen.indices import IndexPrinter
from fx_fuser.codegen.narrow import bf16_arithmetic, is_exact, needed_by
from fx_fuser.codegen.parameters import Parameters, register_type
from fx_fuser.codegen.statements import Scopes
from fx_fuser.ir.dtypes import C_NAMES, compute_dtype, is_narrow_float
from fx_fuser.ir.loop import scalars as sc
from fx_fuser.ir.loop.scalars import Scalar
from fx_fuser.ir.traversal import postorder
from fx_fuser.schedule.tile import Tile


def literal(value: bool | int | float, dtype: torch.dtype) -> str:
    c_type = register_type(dtype)
    if dtype == torch.bool:
        return "true" if value else "false"
    if not dtype.is_floating_point:
        return "lowest<i64>()" if value == -(2**63) else f"{c_type}({value})"
    if math.isnan(value):
        return f"quiet_nan<{c_type}>()"
    if math.isinf(value):
        return f"{'highest' if value > 0 else 'lowest'}<{c_type}>()"
    text = repr(value) if c_type == "double" else _shortest_float(value) + "f"
    return f"({text})" if text.startswith("-") else text


def _shortest_float(value: float) -> str:
    for digits in range(9):
        short = float(f"{value:.{digits}e}")
        if abs(short) < 3.4e38 and struct.pack("f", short) == struct.pack("f", value):
            return repr(short)
    return repr(value)


class Values:
    """Runs and reduction states are the lowering's to make. It leaves how to read them in `scopes`."""

    def __init__(self, scopes: Scopes, parameters: Parameters, index_type: str) -> None:
        self.scopes, self.parameters = scopes, parameters
        self.index = IndexPrinter(index_type, scopes, parameters, self._known)

    def of(self, root: Scalar, tile: Tile) -> str:
        def pending(scalar: Scalar) -> tuple[Scalar, ...]:
            known = self.scopes.find(scalar) or self.scopes.find((tile, scalar))
            return () if known or isinstance(scalar, sc.Load) else needed_by(scalar)

        for scalar in postorder([root], pending):
            if not self.scopes.find(scalar):
                with self.scopes.hoisted(self.scopes.depth_of(tile.needs[scalar])):
                    in_array = self.scopes.find((tile, scalar))
                    self.scopes.current.names[scalar] = in_array or self._define(scalar, tile)
        return self._known(root)

    def take_in(self, state: sc.Accumulate, name: str, term: Sequence[str]) -> str:
        """The statement by which a state takes in one term."""
        is_element = not state.merges or len(term) == 1 + state.reducer.finds_position
        return f"{name}.add({', '.join(term)});" if is_element else f"{name}.merge({{{', '.join(term)}}});"

    def state_type(self, state: sc.Accumulate | sc.Prefix) -> str:
        narrow = isinstance(state, sc.Accumulate) and state.reducer.finds_position and not state.merges
        positions = f", {self.index.type}" if narrow else ""
        return f"{state.reducer.struct}<{register_type(state.dtype)}{positions}>"

    def _known(self, scalar: Scalar) -> str:
        name = self.scopes.find(scalar)
        assert name is not None
        return name

    def _let(self, stem: str, c_type: str, expression: str) -> str:
        name = self.scopes.fresh(stem)
        self.scopes.emit(f"const {c_type} {name} = {expression};")
        return name

    def _define(self, scalar: Scalar, tile: Tile) -> str:
        c_type = register_type(scalar.dtype)
        if isinstance(scalar, sc.Load):
            run, element = tile.place[scalar]
            return f"{self.scopes.find(run)}[{self.index(element)}]"
        args = [self._known(operand) for operand in needed_by(scalar)]
        if wide := bf16_arithmetic(scalar):
            return self._let(wide.op.name, c_type, f"bf16_{wide.op.name}({', '.join(args)})")
        match scalar:
            case sc.Const(value=value):
                return literal(value, scalar.dtype)
            case sc.Argument():
                return self.parameters.name(scalar)
            case sc.Apply(op=op):
                return self._let(op.name.removeprefix("fast_"), c_type, op.expression(scalar.operands[0].dtype, *args))
            case sc.Convert():
                return self._convert(scalar, args[0])
            case sc.Choose():
                return self._let("where", c_type, "{} ? {} : {}".format(*args))
            case sc.Position():
                return self._let("position", c_type, self.index(tile.index[scalar]))
            case sc.Test():
                return self._let("inside", c_type, self.index.nonnegative(tile.index[scalar]))
            case sc.Checked(extent=extent):
                in_use = [args[1]] if scalar.operands[1] is not sc.TRUE else []
                check = f"checked_index({', '.join([args[0], self.index(extent), *in_use])})"
                return self._let("index", self.index.type, check)
            case sc.After():
                return args[0]
            case sc.Member(name=name):
                return f"i64({args[0]}.{name})" if name == "position" else f"{args[0]}.{name}"
            case sc.Accumulate(over=over) if not over:
                name = self.scopes.fresh(scalar.reducer.name)
                self.scopes.emit(f"{self.state_type(scalar)} {name};")
                for term in scalar.terms:
                    self.scopes.emit(self.take_in(scalar, name, [self._known(operand) for operand in term]))
                return name
        raise AssertionError(f"the lowering has not provided this {type(scalar).__name__}")

    def _convert(self, scalar: sc.Convert, x: str) -> str:
        source, target = scalar.operands[0].dtype, scalar.dtype
        c_type = register_type(target)
        if scalar.bitwise:
            bits = f"exactly<{C_NAMES[source]}>({x})" if is_narrow_float(source) else x
            return self._let("bits", c_type, f"widen(bit_cast<{C_NAMES[target]}>({bits}))")
        converted = x if compute_dtype(source) == compute_dtype(target) else f"convert<{c_type}>({x})"
        if is_narrow_float(target) and not is_exact(scalar.operands[0], target):
            return self._let("rounded", c_type, f"round_to<{C_NAMES[target]}>({converted})")
        return x if converted is x else self._let("cast", c_type, converted)
