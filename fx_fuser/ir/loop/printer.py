"""A part as text, for people: its nest as loops, with a line for each scalar in the outermost loop that can hold it."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from textwrap import indent
from typing import assert_never

from fx_fuser.ir import index as ix
from fx_fuser.ir.dtypes import dtype_name
from fx_fuser.ir.index import Symbol
from fx_fuser.ir.loop import scalars as sc
from fx_fuser.ir.loop.nest import Nest, Reducing, Refusal, Sorting, nest_of
from fx_fuser.ir.loop.part import Part, extent
from fx_fuser.ir.loop.scalars import Scalar

_AXIS_NAMES = "ijklmn"


def format_part(part: Part) -> str:
    """The axes are named `i`, `j`... in the part's order, so that equal parts print alike."""
    names = (*_AXIS_NAMES, *(f"i{place}" for place in range(len(_AXIS_NAMES), len(part.axes))))
    axes = {axis: ix.axis_symbol(name, extent([axis])) for axis, name in zip(part.axes, names, strict=False)}
    nest = nest_of(part.rewrite(axes.values(), {old: new.expr for old, new in axes.items()}))
    if isinstance(nest, Refusal):
        return f"no nest: {nest.reason}"
    prologue = [f"in each block:\n{indent(format_part(first), '  ')}" for first in part.prologue]
    return "\n".join([*prologue, *map(str, part.products), *_Printer(nest).run()])


class _Printer:
    """Writes the lines of one nest, and names each scalar where it is first needed."""

    def __init__(self, nest: Nest) -> None:
        self._nest = nest
        self._lines: list[str] = []
        self._names = ChainMap[Scalar, str]()  # a map for each open loop
        self._numbers = count()
        self._states = {state: f"{state.reducer}{number}" for number, state in enumerate(nest.part.reductions)}

    def run(self) -> list[str]:
        nest = self._nest
        column_axes = nest.columns.axes if nest.columns else frozenset()
        with self._loop(nest.independent):
            with self._loop(column_axes):
                for number in range(1, nest.passes + 1):
                    self._pass(number)
                if isinstance(nest.rows, Sorting):
                    self._ranks(nest.rows)
                if nest.groups and nest.groups.stores:
                    with self._loop(nest.row_axes - nest.groups.axes):
                        self._define(nest.groups.stores)
                self._define(nest.rows.stores if isinstance(nest.rows, Reducing) else ())
            if nest.columns:
                with self._loop(nest.row_axes):
                    self._define(nest.columns.stores)
        return self._lines

    def _pass(self, number: int) -> None:
        nest = self._nest
        stores, carried = (nest.stores, nest.carried) if number == nest.passes else ((), ())
        states = [*nest.filled_in(number), *carried]
        roots = [*(operand for state in states for operand in state.operands), *stores]
        if nest.row_axes:
            self._define(x for x in sc.within_pass(roots) if x.depth and x.axes.isdisjoint(nest.row_axes))
        with self._loop(nest.row_axes, f"  # pass {number} of {nest.passes}" * (nest.passes > 1)):
            self._fill(states)
            self._define(stores)

    def _ranks(self, level: Sorting) -> None:
        for state in level.ranks.states:
            with self._loop(level.ranks.axes):
                self._fill([state])
        with self._loop(level.ranks.axes if level.stores else frozenset()):
            self._define(level.stores)
        self._define(level.ranks.stores)

    def _fill(self, states: Iterable[sc.Accumulate]) -> None:
        for state in states:
            self._define(state.operands)
            for term in state.terms:
                self._emit(f"{self._states[state]}.{'merge' if state.merges else 'add'}({self._listed(term)})")

    @contextmanager
    def _loop(self, axes: frozenset[Symbol], note: str = "") -> Iterator[None]:
        if not axes:
            yield
            return
        ranges = (f"{axis} < {axis.stop}" for axis in self._nest.part.axes if axis in axes)
        self._emit(f"for {', '.join(ranges)}:{note}")
        self._names = self._names.new_child()
        yield
        self._names = self._names.parents

    def _emit(self, line: str) -> None:
        self._lines.append("  " * (len(self._names.maps) - 1) + line)

    def _define(self, roots: Iterable[Scalar]) -> None:
        for scalar in sc.within_pass(roots):
            if scalar not in self._names:
                self._names[scalar] = self._name(scalar)

    def _let(self, scalar: Scalar, expression: str) -> str:
        self._emit(f"{(name := f'v{next(self._numbers)}')}: {dtype_name(scalar.dtype)} = {expression}")
        return name

    def _listed(self, scalars: Sequence[Scalar]) -> str:
        return ", ".join(self._names[scalar] for scalar in scalars)

    def _index(self, scalar: sc.Indexed) -> str:
        checks = (x for x in scalar.operands if isinstance(x, sc.Checked))
        return str(
            ix.substitute(scalar.index, {x.symbol: ix.axis_symbol(self._names[x], x.extent).expr for x in checks})
        )

    def _name(self, scalar: Scalar) -> str:
        """What stands for the scalar from now on, after the line that defines it, if it needs one."""
        if isinstance(scalar, sc.Accumulate) and scalar.over:
            return self._states[scalar]
        operands = self._listed(scalar.operands)
        match scalar:
            case sc.Const(value=number):
                return repr(number)
            case sc.Argument(position=position):
                return f"in{position}"
            case sc.Member(name=name):
                return f"{operands}.{name}"
            case sc.After():
                return self._names[scalar.operands[0]]
            case sc.Apply(op=op):
                return self._let(scalar, f"{op}({operands})")
            case sc.Convert(bitwise=bitwise):
                return self._let(scalar, f"{'bitcast' if bitwise else 'cast'}({operands})")
            case sc.Choose():
                return self._let(scalar, f"where({operands})")
            case sc.Checked(extent=length):
                return self._let(scalar, f"checked({self._names[scalar.operands[0]]} < {length})")
            case sc.Accumulate(reducer=reducer):
                return self._let(scalar, f"{reducer}({operands})")
            case sc.LibraryProduct():
                return self._let(scalar, f"library_matmul({operands})")
            case sc.Prefix(reducer=reducer, axis=axis):
                return self._let(scalar, f"running_{reducer}({operands}, along={axis})")
            case sc.Ranked(name=name):
                return self._let(scalar, f"{operands}[{self._index(scalar)}].{name}")
            case sc.Position():
                return self._let(scalar, self._index(scalar))
            case sc.Test():
                return self._let(scalar, f"{self._index(scalar)} >= 0")
            case sc.Load(buffer=buffer):
                mask = "" if scalar.mask is sc.TRUE else f" if {self._names[scalar.mask]}"
                return self._let(scalar, f"{buffer}[{self._index(scalar)}]{mask}")
            case sc.Store(buffer=buffer, combine=combine):
                place, value = f"{buffer}[{self._index(scalar)}]", self._names[scalar.value]
                self._emit(f"atomic_{combine}({place}, {value})" if combine else f"{place} = {value}")
                return place
            case _:
                assert_never(scalar)
