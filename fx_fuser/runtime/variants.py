"""Variants: a fusion compiled for some of the sizes that it can meet, and the conditions that say which."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from fx_fuser.ir import index as ix
from fx_fuser.ir.facts import Facts
from fx_fuser.ir.index import Index, Symbol
from fx_fuser.ir.nodes import Fusion, Node
from fx_fuser.ir.specialize import specialize
from fx_fuser.program import Chooser, Program, compile_fusion
from fx_fuser.runtime.arguments import tensor_inputs
from fx_fuser.target import Target

_SPECIALIZED = 3  # after this many variants, the next serves all sizes
_MULTIPLES = (8, 4)  # of a width or stride, worth a variant because they keep the vectors


@dataclass(frozen=True, slots=True)
class Variant:
    program: Program
    seen: Mapping[Symbol, int]  # the sizes that it was scheduled for
    sizes: Mapping[Symbol, Index]  # each of the fusion's symbols: a constant, or a multiple of one of the program's
    conditions: tuple[Index, ...]  # on the program's symbols: each must be at least zero
    misaligned: frozenset[int]  # the inputs that need not be aligned. One of them must not be
    exact: bool = False  # none of them must be

    def for_running(self) -> "Variant":
        """Without the plan behind each kernel, which only a report reads."""
        launches = tuple(replace(launch, bodies=()) for launch in self.program.launches)
        return replace(self, program=replace(self.program, launches=launches))

    def serves(self, sizes: Mapping[Symbol, int], misaligned: frozenset[int]) -> bool:
        own = _own_sizes(self.sizes, sizes)
        matches = all(ix.evaluate(form, own) == sizes[symbol] for symbol, form in self.sizes.items())
        fits = misaligned == self.misaligned or (bool(misaligned) and not self.exact and misaligned < self.misaligned)
        return matches and fits and all(ix.evaluate(c, own) >= 0 for c in self.conditions)


def compile_variant(
    fusion: Fusion,
    labels: Mapping[Node, str],
    sizes: Mapping[Symbol, int],
    misaligned: frozenset[int],
    earlier: Sequence[Variant],
    target: Target,
    choose: Chooser,
) -> Variant:
    def narrowed_to(forms: Mapping[Symbol, Index], hints: Mapping[Symbol, int], loose: frozenset[int]) -> Variant:
        narrowed, renamed = specialize(fusion, forms) if forms else (fusion, {node: node for node in labels})
        facts = Facts(_own_sizes(forms, hints), general)
        for extent in _extents(narrowed):
            facts.at_most(1, extent)
        new_labels = {renamed[node]: label for node, label in labels.items() if node in renamed}
        program = compile_fusion(narrowed, target, facts, new_labels, loose, choose)
        positive = [symbol.expr - 1 for symbol in facts.hints]
        return Variant(program, dict(sizes), forms, (*positive, *facts.conditions), loose, deterministic)

    deterministic = torch.are_deterministic_algorithms_enabled()
    general = len(earlier) >= _SPECIALIZED and not deterministic
    if not deterministic:
        loose = misaligned.union(*(variant.misaligned for variant in earlier)) if misaligned else misaligned
        return narrowed_to(_forms(fusion, sizes, earlier, general), sizes, loose)

    # The kernel must not depend on which sizes came first. A size stands for all up to the next power of two.
    forms = _forms(fusion, sizes, (), general=False, multiples=())
    octaves = {s: 1 << (size - 1).bit_length() for s, size in sizes.items() if not isinstance(forms[s], int)}
    if all(ix.evaluate(extent, {**sizes, **octaves}) > 0 for extent in _extents(fusion)):
        variant = narrowed_to(forms, {**sizes, **octaves}, misaligned)
        ends = [end for s, top in octaves.items() for end in (top - forms[s], forms[s] - top // 2 - 1)]
        variant = replace(variant, conditions=(*variant.conditions, *ends))
        if variant.serves(sizes, misaligned):
            return variant
    return narrowed_to(sizes, sizes, misaligned)


def _forms(
    fusion: Fusion,
    sizes: Mapping[Symbol, int],
    earlier: Sequence[Variant],
    general: bool,
    multiples: Sequence[int] = _MULTIPLES,
) -> dict[Symbol, Index]:
    """Widths start as constants, and become arguments once they are seen to vary. Other sizes are arguments."""
    emptied = {s for extent in _extents(fusion) if ix.evaluate(extent, sizes) <= 0 for s in ix.symbols(extent)}
    widths, strides = _widths(fusion), _stride_symbols(fusion)
    forms: dict[Symbol, Index] = {}
    for symbol, value in sizes.items():
        values = [value, *(variant.seen[symbol] for variant in earlier)]
        if symbol in emptied or value < 1 or (symbol in widths and len(set(values)) == 1):
            forms[symbol] = value
        else:
            # A general variant keeps a factor only if every size so far has had it.
            judged = values if general else [value]
            wanted = multiples if symbol in widths | strides else ()
            factor = next((m for m in wanted if all(seen % m == 0 for seen in judged)), 1)
            forms[symbol] = factor * ix.size_symbol(symbol.name, 1).expr
    return forms


def _own_sizes(forms: Mapping[Symbol, Index], sizes: Mapping[Symbol, int]) -> dict[Symbol, int]:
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
