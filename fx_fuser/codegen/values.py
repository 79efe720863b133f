"""Scalars as named C++ values, each placed in the outermost loop that can hold it."""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple, assert_never

import torch

from fx_fuser.codegen.builder import Builder, Scoped
from fx_fuser.codegen.fragment import Fragment
from fx_fuser.codegen.indices import IndexPrinter
from fx_fuser.codegen.narrow import bf16_arithmetic, needed_by
from fx_fuser.codegen.parameters import Parameters, register_type
from fx_fuser.codegen.statements import Call, Code, Declare, code, joined
from fx_fuser.ir.dtypes import C_NAMES, compute_dtype, is_narrow_float
from fx_fuser.ir.index import Index
from fx_fuser.ir.loop import scalars as sc
from fx_fuser.ir.loop.scalars import Scalar
from fx_fuser.ir.traversal import postorder
from fx_fuser.schedule.pairing import is_exact
from fx_fuser.schedule.tile import Run, Tile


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


def take_in(state: sc.Accumulate, entry: Code, term: Sequence[Code]) -> Code:
    """The call by which a state takes in one term: an element, or another state."""
    is_element = not state.merges or len(term) == state.reducer.arity
    return code("{}.add({})" if is_element else "{}.merge({{{}}})", entry, joined(", ", term))


class InPatch(NamedTuple):
    """Where a run lies in a patch, for the threads in which all the `guards` hold."""

    array: str
    start: Index
    guards: tuple[Code, ...]


class Values:
    """Writes the code for scalars, each once, in the outermost loop that can hold it.

    What takes more than one point to make comes from others: `Loads` fills `packs`, a collective `provide`s its states,
    and whoever has computed a value for a whole tile can `hold` it.
    """

    def __init__(self, builder: Builder, parameters: Parameters, index_type: str) -> None:
        self.builder, self.parameters = builder, parameters
        self.packs = Scoped[Run, Fragment](builder)
        self.patched: dict[Run, InPatch] = {}
        self._known = Scoped[Scalar, Code](builder)
        self._provided = Scoped[Scalar, Code](builder)
        self._held = Scoped[tuple[Tile, Scalar], Code](builder)
        self._in_packs = Scoped[tuple[Tile, Scalar], Code](builder)
        self.index = IndexPrinter(index_type, builder, parameters, self._known.__getitem__)

    def provide(self, result: sc.Accumulate | sc.Prefix, entry: Code) -> None:
        """Say how to read a collective's result, until the current block closes."""
        self._provided[result] = entry

    def hold(self, scalar: Scalar, tile: Tile, entry: Code) -> None:
        """Say that an array has this scalar for each of a tile's positions, so that it need not be computed."""
        self._held[tile, scalar] = entry

    def hold_pack(self, scalar: Scalar, tile: Tile, pack: Code, element: Index) -> None:
        """`hold` for a 16-bit float whose current vector is a `Pack`, which can be used whole."""
        self._in_packs[tile, scalar] = pack
        self.hold(scalar, tile, code("{}[{}]", pack, str(element)))

    def has_pack(self, scalar: Scalar, tile: Tile) -> bool:
        return self._in_packs.get((tile, scalar)) is not None

    def pack_of(self, scalar: Scalar, tile: Tile) -> Code:
        return self._in_packs[tile, scalar]

    def is_held(self, scalar: Scalar, tile: Tile) -> bool:
        return self._held.get((tile, scalar)) is not None

    def of(self, root: Scalar, tile: Tile) -> Code:
        """The scalar at the current position, after the statements that compute it, if none have yet."""
        found: dict[Scalar, Code] = {}

        def pending(scalar: Scalar) -> tuple[Scalar, ...]:
            depth = self.builder.depth_of(tile.needs[scalar])
            if ready := self._known.get(scalar, depth) or self._provided.get(scalar) or self._held.get((tile, scalar)):
                found[scalar] = ready
            return () if ready or isinstance(scalar, sc.Load) else needed_by(scalar)

        for scalar in postorder([root], pending):
            if scalar not in found:
                with self.builder.hoisted(self.builder.depth_of(tile.needs[scalar])):
                    operands = [] if isinstance(scalar, sc.Load) else [found[x] for x in needed_by(scalar)]
                    found[scalar] = self._known[scalar] = self._define(scalar, operands, tile)
        return found[root]

    def address(self, run: Run, tile: Tile) -> Code:
        """The pointer to a run's first element."""
        return code("&{}[{}]", *self.place(run, tile))

    def place(self, run: Run, tile: Tile) -> tuple[str, Code]:
        """A run's array, and the index of its first element."""
        for operand in run.operands:
            self.of(operand, tile)
        if patch := self.patched.get(run):
            return patch.array, self.index(patch.start)
        return self.parameters.name(run.buffer), self.index(run.start)

    def shared_array(self, run: Run) -> str | None:
        """The array in shared memory that a run lies in, if any."""
        if patch := self.patched.get(run):
            return patch.array
        return self.parameters.name(run.buffer) if run.buffer.role == "shared" else None

    def state_type(self, state: sc.Accumulate | sc.Prefix) -> str:
        narrow = isinstance(state, sc.Accumulate) and state.reducer.finds_position and not state.merges
        positions = f", {self.index.type}" if narrow else ""
        return f"{state.reducer.struct}<{register_type(state.dtype)}{positions}>"

    def _define(self, scalar: Scalar, args: Sequence[Code], tile: Tile) -> Code:
        def let(stem: str, value: Code) -> Code:
            return self.builder.let(register_type(scalar.dtype), self.builder.fresh(stem), value)

        if wide := bf16_arithmetic(scalar):
            return let(wide.op.name, code("bf16_{}({})", wide.op.name, joined(", ", args)))
        match scalar:
            case sc.Const(value=value):
                return Code(literal(value, scalar.dtype))
            case sc.Argument():
                return Code(self.parameters.name(scalar))
            case sc.Load():
                run, element = tile.place[scalar]
                return code("{}[{}]", self.packs[run].entry, self.index(element))
            case sc.Apply(op=op):
                return let(op.name.removeprefix("fast_"), code(op.template(scalar.operands[0].dtype), *args))
            case sc.Convert():
                stem, converted = _conversion(scalar, args[0])
                return let(stem, converted) if stem else converted
            case sc.Choose():
                return let("where", code("{} ? {} : {}", *args))
            case sc.Ranked(name=name):
                return let(name, code("{}.{}({})", args[0], name, self.index(tile.index[scalar])))
            case sc.Position():
                return let("position", self.index(tile.index[scalar]))
            case sc.Test():
                return let("inside", self.index.nonnegative(tile.index[scalar]))
            case sc.Checked(extent=extent):
                in_use = [args[1]] if scalar.operands[1] is not sc.TRUE else []
                check = code("checked_index({})", joined(", ", [args[0], self.index(extent), *in_use]))
                return self.builder.let(self.index.type, self.builder.fresh("index"), check, has_effects=True)
            case sc.After():
                return args[0]
            case sc.Member(name=name):
                return code("i64({}.{})" if name == "position" else "{}.{}", args[0], name)
            case sc.Accumulate(over=over) if not over:  # a short reduction, written out
                self.builder.add(Declare(self.state_type(scalar), name := self.builder.fresh(scalar.reducer.name)))
                named = dict(zip(scalar.operands, args, strict=True))
                for term in scalar.terms:
                    self.builder.add(Call(take_in(scalar, Code(name), [named[operand] for operand in term])))
                return Code(name)
            case sc.Accumulate() | sc.Prefix() | sc.LibraryProduct() | sc.Store():
                raise AssertionError(f"the lowering has not provided this {type(scalar).__name__}")
            case _:
                assert_never(scalar)


def _conversion(scalar: sc.Convert, x: Code) -> tuple[str | None, Code]:
    """A stem for the result's name and its expression, or no stem and `x` if a register needs no change."""
    source, target = scalar.operands[0].dtype, scalar.dtype
    if scalar.bitwise:
        bits = code("exactly<{}>({})", C_NAMES[source], x) if is_narrow_float(source) else x
        return "bits", code("widen(bit_cast<{}>({}))", C_NAMES[target], bits)
    converted = (
        x if compute_dtype(source) == compute_dtype(target) else code("convert<{}>({})", register_type(target), x)
    )
    is_byte = source.itemsize == 1 and target.itemsize == 2  # a 16-bit float holds any value of one byte
    if is_narrow_float(target) and not (is_byte or is_exact(scalar.operands[0], target)):
        return "rounded", code("round_to<{}>({})", C_NAMES[target], converted)
    return None if converted is x else "cast", converted
