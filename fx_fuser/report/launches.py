"""Facts about the launches that served one call of a segment."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from fx_fuser.codegen.assemble import Launch
from fx_fuser.codegen.library import LibraryLaunch
from fx_fuser.compile.fusion import Program
from fx_fuser.compile.variants import Variant, own_sizes
from fx_fuser.frontend.graph import FusedSegment
from fx_fuser.ir.facts import Facts
from fx_fuser.ir.loop.part import Part
from fx_fuser.ir.loop.scalars import Accumulate, Buffer, Load, Store
from fx_fuser.ir.tensor.specialize import specialize
from fx_fuser.plan.access import traffic
from fx_fuser.runtime.arguments import misaligned_inputs, read_size


@dataclass(frozen=True, slots=True)
class Served:
    """The variant that took one call of a segment."""

    variant: Variant
    program: Program
    facts: Facts  # the call's sizes, under the variant's names for them


def served(step: FusedSegment, arguments: Sequence[Any]) -> Served | None:
    """The variant that has just run on these arguments, or None if ATen did."""
    compiled = step.compiled
    sizes = {symbol: int(read_size(source, arguments)) for symbol, source in compiled.sources.items()}
    variant = compiled.variant_for(sizes, misaligned_inputs(compiled.fusion, arguments))
    if variant is None and not compiled.failure:  # a misaligned argument was copied for the sake of its strides
        variant = compiled.variant_for(sizes)
    if variant is None:
        return None
    assert variant.program is not None  # a report compiles afresh
    return Served(variant, variant.program, Facts(own_sizes(variant.sizes, sizes)))


def origins(step: FusedSegment, served: Served) -> Iterator[list[fx.Node]]:
    """The graph's nodes that each launch computes, in the graph's order."""
    _, renamed = specialize(step.conversion.fusion, served.variant.sizes, served.variant.empty)
    sources = {renamed[value]: node for value, node in step.conversion.origins.items() if value in renamed}
    for launch in served.program.steps:
        computed = {sources.get(value) for part in launch.parts for value in part.origins}
        yield [node for node in step.segment.nodes if node in computed]


def bytes_moved(launch: Launch, facts: Facts) -> int:
    """What the accesses touch. A tensor that is read at several indices still comes from memory once."""
    touched = Counter[tuple[Buffer, bool]]()
    for part in (piece for whole in launch.parts for piece in (*whole.prologue, whole)):
        for x in (operand for product in part.products for operand in (product.left, product.right)):
            touched[x.buffer, False] += facts.hint(x.count * x.lines * x.elements) * x.buffer.dtype.itemsize
        for access in (access for access in part.accesses if not access.buffer.is_on_chip):
            touched[access.buffer, isinstance(access, Store)] += traffic(access, facts)
    return sum(min(count, facts.hint(buffer.span) * buffer.dtype.itemsize) for (buffer, _), count in touched.items())


def flops_of(launch: Launch, facts: Facts) -> int:
    products = (product for part in launch.parts for product in part.products)
    return sum(2 * facts.hint(x.batch * x.rows * x.columns * x.depth) for x in products)


def cuts_within(program: Program, place: int) -> Iterator[str]:
    """Why one launch of a segment is not joined with the others, in the words of the stage that decided it."""
    launches = program.steps
    parts = _parts(launches[place : place + 1])
    for part in parts:
        for later in _parts(launches[place + 1 :]):
            if reason := _dependence(program, part, later):
                yield reason
    if place and not any(
        _dependence(program, earlier, part) for earlier in _parts([launches[place - 1]]) for part in parts
    ):
        yield "it does not need the kernel before it, but their blocks differ too much, or the launch was full"


def _parts(launches: Sequence[Launch | LibraryLaunch]) -> list[Part]:
    return [part for launch in launches for part in launch.parts]


def _dependence(program: Program, first: Part, second: Part) -> str | None:
    passed = [buffer for buffer in first.writes if buffer in second.reads + second.writes]
    if not passed:
        return None if set(first.reads).isdisjoint(second.writes) else "a later kernel overwrites what it reads"
    if any(state.merges for state in second.find(Accumulate)):
        return "its reduction is spread over blocks, and a later kernel combines their partial results"
    if any(x.role == "in" for x in second.writes) and all(isinstance(x.value, Load) for x in second.stores):
        otherwise = "its result replaces an input that is still needed, so a later kernel copies it there"
    else:
        otherwise = "a later kernel needs the whole of its result"
    cuts = (program.plan.cuts[buffer].reason for buffer in passed if buffer in program.plan.cuts)
    return next(cuts, otherwise)
