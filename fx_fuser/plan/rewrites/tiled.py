"""Taking large matmuls from the library, and multiplying them tile by tile in a part that reads their results.

Merging is over by now, so that part is all the work that could follow the matmul in one kernel: its epilogue. If others
need the result too, it also stores that. A matmul stays the library's unless this is expected to save time.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from itertools import combinations

from fx_fuser.ir import index as ix
from fx_fuser.ir.facts import Facts
from fx_fuser.ir.index import Index
from fx_fuser.ir.loop import scalars as sc
from fx_fuser.ir.loop.library import product_of
from fx_fuser.ir.loop.matmul import has_matmul
from fx_fuser.ir.loop.nest import Reducing, Refusal, levels_of
from fx_fuser.ir.loop.part import Part, extent
from fx_fuser.ir.loop.product import Product
from fx_fuser.ir.loop.scalars import Buffer, Checked, Load, Scalar, Store
from fx_fuser.plan.access import dense_digits
from fx_fuser.plan.dataflow import Dataflow
from fx_fuser.plan.domain import Axes, split_for
from fx_fuser.plan.rewrites.unrolling import without_equal_pieces

# The microseconds that a tiled part saves over the parts that it replaces, or why it should not replace them.
Gain = Callable[[Part, Sequence[Part]], float | Refusal]

_MOST_TRIED = 4  # of the matmuls that one part reads
_MOST_TAKEN = 2


def tile_matmuls(
    flow: Dataflow, kept: Collection[Buffer], gain: Gain, axes: Axes, facts: Facts
) -> dict[Buffer, Refusal]:
    """Move matmuls into their readers where that pays, and return why the library still makes each other result."""
    refusals: dict[Buffer, Refusal] = {}

    def attempt(host: int | None, calls: Sequence[int]) -> tuple[float, Part] | Refusal:
        members = {*calls} if host is None else {*calls, host}
        if flow.ancestors(set[int]().union(*(flow.before[slot] for slot in members)) - members) & members:
            return Refusal("another kernel has to run between the matmul and its reader")
        results = [flow.parts[call].writes[0] for call in calls]
        wanted = [x for x in results if x.role != "tmp" or x in kept or flow.readers[x] - members]
        epilogue = _copy(results[0], axes) if host is None else flow.parts[host]
        tiled = _tiled(epilogue, [flow.parts[call] for call in calls], wanted, axes, facts)
        if isinstance(tiled, Refusal):
            return tiled
        saved = gain(tiled, [flow.parts[slot] for slot in sorted(members)])
        return saved if isinstance(saved, Refusal) else (saved, tiled)

    def take_best(host: int | None, choices: Sequence[tuple[int, ...]]) -> None:
        options = []
        for calls in choices:
            if isinstance(outcome := attempt(host, calls), Refusal):
                for call in calls:
                    refusals.setdefault(flow.parts[call].writes[0], outcome)
            else:
                options.append((*outcome, calls))
        if options:
            _, tiled, calls = max(options, key=lambda option: option[0])
            slot, *others = calls if host is None else (host, *calls)
            for other in others:
                flow.absorb(slot, other, tiled)
            flow.put(slot, tiled)

    def is_call(slot: int) -> bool:
        part = flow.parts[slot]
        return part.library is not None and flow.writers[part.writes[0]] == {slot}

    for host in [slot for slot, part in flow.parts.items() if not part.library]:
        read = [
            x for x in sorted(flow.before[host]) if is_call(x) and flow.parts[x].writes[0] in flow.parts[host].reads
        ]
        take_best(host, [x for count in range(_MOST_TAKEN, 0, -1) for x in combinations(read[-_MOST_TRIED:], count)])
    for call in list(filter(is_call, flow.parts)):
        take_best(None, [(call,)])
    return {x: refusals[x] for part in flow.parts.values() if part.library for x in part.writes if x in refusals}


def _copy(buffer: Buffer, axes: Axes) -> Part:
    """The epilogue that only stores the result."""
    own, (place,) = axes.over([buffer.span])
    return Part(own, (sc.store(buffer, place, sc.load(buffer, place)),))


def _tiled(host: Part, calls: Sequence[Part], wanted: Collection[Buffer], axes: Axes, facts: Facts) -> Part | Refusal:
    """The host with these calls as its products. It also stores those of their results that are `wanted`."""
    if host.scatters or host.find(Checked):
        return Refusal("its reader looks up or scatters by indices from data")
    if has_matmul(host) or not all(isinstance(level, Reducing) for level in levels_of(host)):
        return Refusal("its reader is a scan, a sort or another matmul")
    products: dict[Buffer, Product] = {}
    written = {buffer for part in (host, *calls) for buffer in part.writes}
    for number, call in enumerate(calls):
        if isinstance(product := product_of(call), Refusal):
            return product
        if not written.isdisjoint(product.reads):
            return Refusal("its reader, or another matmul that this reads, writes one of its operands")
        products[product.result] = replace(
            product, result=Buffer("product", number, call.writes[0].dtype, product.result.span, True)
        )

    def loads(part: Part) -> list[Load]:
        return [load for load in part.find(Load) if load.buffer in products]

    def coordinates(part: Part) -> Iterator[Index]:
        return (x for load in loads(part) for x in products[load.buffer].coordinates(load.index))

    host = split_for(without_equal_pieces(host, axes), coordinates, axes)
    if any(load.mask is not sc.TRUE for load in loads(host)):
        return Refusal("its reader pads it, or joins it to something else")
    on_chip: dict[Scalar, Scalar] = {x: sc.load(products[x.buffer].result, x.index) for x in loads(host)}
    copies: list[Store] = []
    for result in wanted:
        own = [load for load in loads(host) if load.buffer is result]
        if not _reads_each_once(host, own, facts):
            return Refusal("others need all of its result, and its reader takes only a part")
        copies += [sc.store(result, load.index, on_chip[load]) for load in own]
    origins = tuple(dict.fromkeys(node for part in (*calls, host) for node in part.origins))
    tiled = host.replacing(on_chip)
    return replace(tiled.keeping([*copies, *tiled.stores]), origins=origins, products=tuple(products.values()))


def _reads_each_once(part: Part, loads: Sequence[Load], facts: Facts) -> bool:
    """Whether the loads between them take every element of their buffer once, as `x[i]` and `x[i + 8]` do of 16."""
    shifts = sorted(ix.constant_term(load.index) for load in loads)
    if len({load.index - ix.constant_term(load.index) for load in loads}) != 1:
        return False
    gap, which = shifts[-1] // max(1, len(shifts) - 1), ix.axis_symbol("which", len(shifts))
    digits = [*part.axes, which] if gap else list(part.axes)
    index = loads[0].index - ix.constant_term(loads[0].index) + which.expr * gap
    is_even = shifts == [gap * place for place in range(len(shifts))]
    return is_even and extent(digits) == loads[0].buffer.span and dense_digits(index, digits, facts) is not None
