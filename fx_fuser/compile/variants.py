"""Variants: a fusion compiled for some of the sizes that it can meet, and the conditions that say which."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from heapq import nlargest

import torch

from fx_fuser.codegen.overlap import Overlap
from fx_fuser.compile.fusion import Program, compile_fusion
from fx_fuser.compile.link import guards_for, link
from fx_fuser.ir import index as ix
from fx_fuser.ir.facts import Facts
from fx_fuser.ir.index import Index, Symbol
from fx_fuser.ir.tensor.nodes import Fusion, Node
from fx_fuser.ir.tensor.specialize import specialize
from fx_fuser.runtime.arguments import tensor_inputs
from fx_fuser.runtime.executable import Executable
from fx_fuser.runtime.guards import admits
from fx_fuser.schedule.gain import Judge, estimated_gain
from fx_fuser.schedule.together import Chooser
from fx_fuser.target import VECTOR_BYTES, Target

_FEW_VARIANTS = 3  # after this many, the next for a small call serves all small calls
_MOST_VARIANTS = 12  # after this many, the next serves all calls
_SMALL_BYTES = 4 << 20  # a call that moves no more is bound by its launch, however general its kernel
_MULTIPLES = (8, 4)  # of a width or stride, worth a variant because they keep the vectors
_MANY_SIZES = 64  # planning a concat is quadratic in its symbols, so more than these start as constants, like widths
_ROUND_WIDTH = 64  # a multiple of this is likely a model's own, and no sequence length

Forms = Mapping[Symbol, Index]  # each of a fusion's symbols: a constant, or a multiple of one of a program's own


@dataclass(frozen=True, slots=True)
class Variant:
    """A fusion compiled for some of the sizes and alignments that it can meet. Its executable's guards say which."""

    executable: Executable
    seen: Mapping[Symbol, int]  # the sizes that it was scheduled for
    sizes: Forms
    empty: frozenset[Index]  # the fusion's extents that it takes to be zero
    program: Program | None  # the plan behind the kernels, which only reports read; a cache does not keep it

    @property
    def misaligned(self) -> frozenset[int]:
        """The inputs that it reads without vectors."""
        return frozenset(tensor.argument for tensor in self.executable.guards.tensors if not tensor.aligned)

    def serves(self, sizes: Mapping[Symbol, int], misaligned: frozenset[int]) -> bool:
        by_name = {symbol.name: value for symbol, value in sizes.items()}
        guards = self.executable.guards
        return admits(guards, [by_name[size.name] for size in guards.sizes], misaligned)


def compile_variant(
    fusion: Fusion,
    labels: Mapping[Node, str],
    sizes: Mapping[Symbol, int],
    misaligned: frozenset[int],
    earlier: Sequence[Variant],
    target: Target,
    choose: Chooser,
    overlap: Overlap = Overlap(),  # noqa: B008
    for_all_sizes: bool = False,
    judge: Judge = estimated_gain,
) -> Variant:
    """The next variant of a fusion, which serves a call with these sizes and these misaligned inputs."""

    def narrowed_to(
        forms: Forms, own: Mapping[Symbol, int], misaligned: frozenset[int], general: bool, within: Sequence[Index] = ()
    ) -> Variant:
        facts = Facts(own, general)
        empty = frozenset(x for x in _extents(fusion) if not facts.at_most(1, ix.substitute(x, forms)))
        narrowed, renamed = specialize(fusion, forms, empty) if forms else (fusion, {node: node for node in labels})
        new_labels = {renamed[node]: label for node, label in labels.items() if node in renamed}
        program = compile_fusion(narrowed, target, facts, new_labels, misaligned, choose, overlap, judge)
        conditions = [*(symbol.expr - 1 for symbol in own), *facts.conditions, *within]
        guards = guards_for(fusion, narrowed, forms, conditions, misaligned)
        guards = replace(guards, misalignment="all" if deterministic else "any")
        return Variant(link(program, guards), dict(sizes), forms, empty, program)

    deterministic = torch.are_deterministic_algorithms_enabled()
    if not deterministic:
        is_last, moved = for_all_sizes or len(earlier) >= _MOST_VARIANTS, _moved_bytes(fusion, sizes)
        general = is_last or (len(earlier) >= _FEW_VARIANTS and ix.evaluate(moved, sizes) <= _SMALL_BYTES)
        forms = _forms_after(earlier, fusion, sizes, general)
        if for_all_sizes:
            forms = {symbol: _varying(symbol, value) for symbol, value in sizes.items()}
        within = [] if is_last else _unless_slow(fusion, forms, ix.substitute(moved, forms), general)
        loose = misaligned.union(*(variant.misaligned for variant in earlier)) if misaligned else misaligned
        return narrowed_to(forms, own_sizes(forms, sizes), loose, general, within)

    if bucket := _bucket(fusion, sizes):
        forms, tops, within = bucket
        if (variant := narrowed_to(forms, tops, misaligned, False, within)).serves(sizes, misaligned):
            return variant
    return narrowed_to(sizes, {}, misaligned, general=False)


def _moved_bytes(fusion: Fusion, sizes: Mapping[Symbol, int]) -> Index:
    """The bytes of the few tensors that are the largest at these sizes."""
    tensors = (*tensor_inputs(fusion), *(output.value for output in fusion.outputs))
    each = [ix.product(node.shape) * node.dtype.itemsize for node in tensors]
    return sum(nlargest(4, each, key=lambda count: ix.evaluate(count, sizes)))


def _unless_slow(fusion: Fusion, forms: Forms, moved: Index, general: bool) -> list[Index]:
    """Conditions that leave a large call to a later variant, if that one would be faster.

    A general variant leaves them all. One for odd widths leaves those whose widths allow longer vectors.
    """
    if general:
        conditions = [_SMALL_BYTES - moved]
    else:
        longest = VECTOR_BYTES // min((node.dtype.itemsize for node in tensor_inputs(fusion)), default=VECTOR_BYTES)
        useful = [multiple for multiple in _MULTIPLES if multiple <= longest]
        varying = _widths(fusion) | _stride_symbols(fusion)
        widths = [form for symbol, form in forms.items() if symbol in varying and not isinstance(form, int)]
        better = ((width, [m for m in useful if not ix.divides(m, width)]) for width in widths)
        conditions = [_SMALL_BYTES - moved + width % min(missed) * moved for width, missed in better if missed]
    return [condition for condition in conditions if not ix.at_most(0, condition)]


def _bucket(fusion: Fusion, sizes: Mapping[Symbol, int]) -> tuple[Forms, dict[Symbol, int], list[Index]] | None:
    """The sizes that share a kernel with these under deterministic algorithms: forms, greatest values, conditions.

    That kernel must not depend on which sizes came first, so a size stands for all up to the next power of two:
    100 for 65 to 128. None if the greatest would make an empty tensor hold elements, or the reverse.
    """
    widths = _widths(fusion)
    forms = {s: size if s in widths and size % _ROUND_WIDTH == 0 else _varying(s, size) for s, size in sizes.items()}
    tops = {own: 1 << (size - 1).bit_length() for own, size in own_sizes(forms, sizes).items()}
    within = [end for own, top in tops.items() for end in (top - own.expr, own.expr - top // 2 - 1)]
    within += [forms[s] % _ROUND_WIDTH - 1 for s in sizes if s in widths and not isinstance(forms[s], int)]
    at_top = {symbol: ix.evaluate(form, tops) for symbol, form in forms.items()}
    alike = all((ix.evaluate(x, at_top) > 0) == (ix.evaluate(x, sizes) > 0) for x in _extents(fusion))
    return (forms, tops, within) if alike else None


def _forms_after(earlier: Sequence[Variant], fusion: Fusion, sizes: Mapping[Symbol, int], general: bool) -> Forms:
    """Widths start as constants, and become arguments once they are seen to vary. Other sizes are arguments."""
    widths, strides = _widths(fusion), _stride_symbols(fusion)
    forms: dict[Symbol, Index] = {}
    for symbol, value in sizes.items():
        values = [value, *(variant.seen[symbol] for variant in earlier)]
        if (symbol in widths or len(sizes) > _MANY_SIZES) and len(set(values)) == 1:
            forms[symbol] = value
        else:
            # A general variant keeps a factor only if every size so far has had it.
            judged = values if general else [value]
            wanted = _MULTIPLES if symbol in widths | strides else ()
            factor = next((m for m in wanted if all(seen % m == 0 for seen in judged)), 1)
            forms[symbol] = factor * _varying(symbol, value)
    return forms


def _varying(symbol: Symbol, value: int) -> Index:
    """Any number with the sign of `value`. A program's own symbols are all positive."""
    return ((value > 0) - (value < 0)) * ix.size_symbol(symbol.name, 1).expr


def own_sizes(forms: Forms, sizes: Mapping[Symbol, int]) -> dict[Symbol, int]:
    """The values of a program's own symbols, in a call with these sizes."""
    return {own: sizes[symbol] // ix.terms(form)[0][1] for symbol, form in forms.items() for own in ix.symbols(form)}


def _extents(fusion: Fusion) -> list[ix.Expr]:
    return list(dict.fromkeys(size for node in fusion.nodes for size in node.shape if isinstance(size, ix.Expr)))


def _widths(fusion: Fusion) -> set[Symbol]:
    """The symbols in the extent of a tensor's innermost axis, which decides its vectors and its rows."""
    layouts = [(node.shape, node.strides or ()) for node in tensor_inputs(fusion)]
    layouts += [(output.value.shape, output.strides) for output in fusion.outputs]
    # The only long axis of a tensor is as likely its batch.
    matrices = [layout for layout in layouts if sum(size != 1 for size in layout[0]) > 1]
    innermost = (size for layout in matrices for size, stride in zip(*layout, strict=True) if stride == 1)
    return {symbol for size in innermost for symbol in ix.symbols(size)}


def _stride_symbols(fusion: Fusion) -> set[Symbol]:
    """The symbols that are strides and not sizes."""
    in_sizes = {symbol for extent in _extents(fusion) for symbol in extent.symbols}
    return {s for node in tensor_inputs(fusion) for stride in node.strides or () for s in ix.symbols(stride)} - in_sizes
