"""Values that a sweep computes for a whole vector at once, before the loop over its elements.

Three kinds gain by it: 16-bit arithmetic, which the GPU does on pairs; divisions by one number, which share its
reciprocal; and costly values of a column, such as its scale, which all of a thread's rows can share.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from fx_fuser.codegen.fragment import Layout
from fx_fuser.codegen.narrow import before_rounding, needed_by
from fx_fuser.codegen.parameters import register_type
from fx_fuser.codegen.statements import Assign, Call, Code, Declare, code
from fx_fuser.codegen.values import Values
from fx_fuser.codegen.walk import Walk
from fx_fuser.ir.dtypes import C_NAMES, compute_dtype, is_narrow_float
from fx_fuser.ir.loop import scalars as sc
from fx_fuser.ir.loop.scalars import Scalar
from fx_fuser.ir.traversal import postorder
from fx_fuser.schedule.pairing import HALVES, SHARED_DIVISION_ELEMENTS, is_exact, is_paired, paired_operands
from fx_fuser.schedule.tile import Tile

_COSTLY = 8  # instructions. Such an op has a slow path, and nvcc does not share code that branches.


class Vectors:
    """Computes such values for the `roots` of one sweep. `Values` then holds them, and reads their elements."""

    def __init__(self, values: Values, tile: Tile, walks: Sequence[Walk], roots: Sequence[Scalar]) -> None:
        self._values, self._builder, self._tile, self._walks = values, values.builder, tile, walks
        self._layout = Layout(elements=tuple(walk for walk in walks if walk.cursor.element))
        self._elements = {walk.cursor.element for walk in self._layout.elements}
        self._roots = roots
        self._arrays: dict[Scalar, str] = {}  # those that are kept for just one vector
        self._users: dict[Scalar, set[Scalar]] = defaultdict(set)
        for scalar in postorder(roots, self._operands):
            for operand in self._operands(scalar):
                self._users[operand].add(scalar)

    def hoist(self) -> None:
        """Before the loops over the copies: compute the costly values that some of those loops would only repeat."""
        is_costly: dict[Scalar, bool] = {}
        groups: dict[tuple[int, Layout], list[Scalar]] = defaultdict(list)
        for scalar in postorder(self._roots, self._operands):
            needs = self._tile.needs[scalar]
            if not self._operands(scalar) or not self._is_repeated(scalar):
                continue
            own = isinstance(scalar, sc.Apply) and scalar.op.cost >= _COSTLY
            is_costly[scalar] = own or any(map(is_costly.get, self._operands(scalar)))
            is_last = any(self._tile.needs[user] != needs for user in self._users[scalar])
            if is_costly[scalar] and is_last and _fits_an_array(scalar):
                layout = Layout.of(needs, self._walks)
                groups[layout.depth_for(needs, self._builder), layout].append(scalar)
        for (depth, layout), group in groups.items():
            with self._builder.hoisted(depth):
                self._keep(group, layout)

    def compute(self, roots: Sequence[Scalar], packed: Sequence[Scalar]) -> None:
        """Within those loops: compute the pairs and quotients that `roots` need, and have `packed` values as packs."""
        for scalar in postorder(roots, self._operands):
            if self._is_shared_division(scalar):
                self._divide(scalar)
            elif self._is_paired(scalar) or scalar in packed:
                self._pack(scalar, scalar)
            elif isinstance(scalar, sc.Store) and self._is_in_words(scalar.value):
                self._pack(scalar.value, scalar.value)

    def _operands(self, scalar: Scalar) -> tuple[Scalar, ...]:
        """What has yet to be computed for a scalar. Loads have been fetched, and a collective provides its own."""
        is_provided = isinstance(scalar, sc.Load | sc.Prefix) or (isinstance(scalar, sc.Accumulate) and scalar.over)
        if is_provided or self._values.is_held(scalar, self._tile):
            return ()
        return paired_operands(scalar) if self._is_paired(scalar) else needed_by(scalar)

    def _is_paired(self, scalar: Scalar) -> bool:
        return is_paired(scalar, self._tile, [walk.cursor for walk in self._walks])

    def _varies(self, scalar: Scalar) -> bool:
        """Whether it differs among a vector's elements. With no vector, each of the part's points counts as one."""
        if self._elements:
            return not self._elements.isdisjoint(self._tile.needs[scalar])
        return scalar.axes.issuperset(self._tile.part.axes)

    def _is_repeated(self, scalar: Scalar) -> bool:
        """Whether a loop that it does not vary with lies around one that it does."""
        needs, layout = self._tile.needs[scalar], Layout.of(self._tile.needs[scalar], self._walks)
        ignored = [place for place, walk in enumerate(self._walks) if walk.cursor.slot not in needs]
        if any(self._walks[place].tiling.loops for place in ignored):
            return bool(layout.sizes)
        first = next((place for place in ignored if self._walks[place].tiling.unroll > 1), None)
        return first is not None and (bool(layout.elements) or any(w in layout.copies for w in self._walks[first:]))

    def _is_shared_division(self, scalar: Scalar) -> bool:
        if not (isinstance(scalar, sc.Apply) and scalar.op.name == "div" and self._operands(scalar)):
            return False
        is_long = len(self._elements) == 1 and self._layout.count >= SHARED_DIVISION_ELEMENTS
        is_float = register_type(scalar.dtype) == "float"
        return is_long and is_float and self._varies(scalar) and not self._varies(scalar.operands[1])

    def _divide(self, division: Scalar) -> None:
        numerator, denominator = division.operands
        with self._builder.hoisted(self._depth_of(division)):
            array = self._gather("div", numerator, division)
            self._builder.add(Call(code("divide_all({}, {})", array, self._values.of(denominator, self._tile))))
            self._values.hold(division, self._tile, self._layout.entry(array))

    def _is_in_words(self, value: Scalar) -> bool:
        """Whether a 16-bit value is only chosen from packs, as a concat's is, so that its elements can stay in them."""
        if value.dtype not in HALVES or len(self._elements) != 1:
            return False
        if isinstance(value, sc.Choose) and self._varying_operands(value) and not self._varies(value.operands[0]):
            return all(not self._varies(x) or self._is_in_words(x) for x in value.operands[1:])
        return self._ready(value) is not None

    def _ready(self, value: Scalar) -> Code | None:
        """The pack that already has exactly this value's vector."""
        if isinstance(value, sc.Load) and not self._values.is_held(value, self._tile):
            run, element = self._tile.place[value]
            is_whole = run.length == self._layout.count and element == self._layout.place
            return self._values.packs[run].entry if is_whole else None
        return self._values.pack_of(value, self._tile) if self._values.has_pack(value, self._tile) else None

    def _pack(self, value: Scalar, user: Scalar) -> Code:
        """The vector as a pack of the user's dtype, which holds it exactly. A 16-bit value is held from now on."""
        c_type = C_NAMES[user.dtype]
        if not self._varies(value):
            return code("splat<{}, {}>({})", c_type, self._layout.count, self._values.of(value, self._tile))
        if value.dtype != user.dtype:
            return self._packed_float(value, user)
        with self._builder.hoisted(self._depth_of(value)):
            if (pack := self._ready(value)) is None:
                stem, made = self._new_pack(value)
                pack = self._builder.let("auto", self._builder.fresh(stem), made)
            self._values.hold_pack(value, self._tile, pack, self._layout.place)
        return pack

    def _new_pack(self, value: Scalar) -> tuple[str, Code]:
        """A stem for the name of a 16-bit value's pack, and the code that makes it."""
        c_type, is_held = C_NAMES[value.dtype], self._values.is_held(value, self._tile)
        match value:
            case sc.Convert(operands=(sc.Apply(op=op) as wide,)) if self._is_paired(value) and not is_held:
                return op.name, code(op.cuda, *(self._pack(x, value) for x in wide.operands))
            case sc.Choose(operands=(condition, *both)) if not self._varies(condition) and not is_held:
                packs = [self._pack(x, value) for x in both]
                return "where", code("choose({}, {}, {})", self._values.of(condition, self._tile), *packs)
            case sc.Load() if not is_held:
                (run, element), array = self._tile.place[value], self._builder.fresh("raw")
                self._builder.add(Declare(c_type, array, (self._layout.count,)))
                with self._layout.each():
                    raw = code("{}.raw({})", self._values.packs[run].entry, self._values.index(element))
                    self._builder.add(Assign(Code(f"{array}[{self._layout.place}]"), raw))
                return "packed", code("pack_raw({})", array)
        is_rounded = is_held or sc.convert(value, compute_dtype(value.dtype)) in self._arrays
        source = value if is_rounded else before_rounding(value)
        function = "repack" if source is value else "pack"
        return "packed", code("{}<{}>({})", function, c_type, self._floats(source, value))

    def _packed_float(self, value: Scalar, user: Scalar) -> Code:
        """`_pack` for a float32: a 16-bit value that was widened, or the negative, the larger or a choice of such."""
        assert is_exact(value, user.dtype)
        match value:
            case _ if self._values.is_held(value, self._tile):
                pass
            case sc.Convert(operands=(source,)):
                return self._pack(source, user)
            case sc.Apply(op=op):
                packs = (self._pack(x, user) for x in value.operands)
                return self._builder.let("auto", self._builder.fresh(op.name), code(op.cuda, *packs))
            case sc.Choose(operands=(condition, *both)) if not self._varies(condition):
                packs = (self._pack(x, user) for x in both)
                return code("choose({}, {}, {})", self._values.of(condition, self._tile), *packs)
        return code("repack<{}>({})", C_NAMES[user.dtype], self._floats(value, user))

    def _floats(self, value: Scalar, user: Scalar) -> str:
        """An array of the value's elements. Widening changes no register, so the widened value's array will do."""
        widened = sc.convert(value, compute_dtype(value.dtype))
        return self._arrays.get(value) or self._arrays.get(widened) or self._gather("wide", value, user)

    def _gather(self, stem: str, value: Scalar, user: Scalar) -> str:
        """A new array of the value's elements for `user`. What others need of the work on the way is kept too."""
        cone = dict.fromkeys(x for x in postorder([value], self._varying_operands) if self._varying_operands(x))
        cone |= dict.fromkeys(x for state in cone if isinstance(state, sc.Accumulate) for x in self._users[state])
        shared = [x for x in cone if _fits_an_array(x) and self._is_wanted(x, {*cone, user})]
        array = self._builder.fresh(stem)
        self._builder.add(Declare(register_type(value.dtype), array, (self._layout.count,)))
        self._keep(shared, self._layout, [(Code(f"{array}[{self._layout.place}]"), value)])
        return array

    def _varying_operands(self, scalar: Scalar) -> tuple[Scalar, ...]:
        return self._operands(scalar) if self._varies(scalar) else ()

    def _is_wanted(self, scalar: Scalar, apart_from: set[Scalar]) -> bool:
        """Whether others need a value that takes more to make again than reading an element of a pack."""
        is_widened = isinstance(scalar, sc.Convert) and is_narrow_float(scalar.operands[0].dtype)
        if is_widened and not self._operands(scalar.operands[0]):
            return False
        return scalar in self._roots or any(map(self._operands, self._users[scalar] - apart_from))

    def _keep(self, scalars: Sequence[Scalar], layout: Layout, others: Iterable[tuple[Code, Scalar]] = ()) -> None:
        """Compute scalars into arrays of their own, and hold those. The same loops fill the `others` entries."""
        arrays = {scalar: self._builder.fresh("kept") for scalar in scalars}
        for scalar, array in arrays.items():
            self._builder.add(Declare(register_type(scalar.dtype), array, layout.sizes))
        with layout.each():
            for entry, scalar in (*((layout.entry(array), x) for x, array in arrays.items()), *others):
                self._builder.add(Assign(entry, self._values.of(scalar, self._tile)))
        for scalar, array in arrays.items():
            self._values.hold(scalar, self._tile, layout.entry(array))
        self._arrays |= arrays if layout == self._layout and layout.sizes else {}

    def _depth_of(self, scalar: Scalar) -> int:
        return self._builder.depth_of(self._tile.needs[scalar] - self._elements)


def _fits_an_array(scalar: Scalar) -> bool:
    """An index is known by its name in addresses, and a reducer's state is no number."""
    return isinstance(scalar, sc.Apply | sc.Convert | sc.Choose | sc.Member)
