"""From tensors to scalars: the value of a node at an index, in terms of loads from the values that are stored."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import torch

from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Index, Shape
from fx_fuser.ir.layout import flatten
from fx_fuser.ir.loop import scalars as sc
from fx_fuser.ir.loop.scalars import TRUE, Buffer, Scalar
from fx_fuser.ir.reducers import DOT
from fx_fuser.ir.tensor import nodes
from fx_fuser.ir.tensor.nodes import Node, axes_of

_Request = tuple[Node, Shape, Scalar]  # a node, an index, and the condition under which that index is valid
_Steps = Generator[_Request, Scalar, Scalar]


@dataclass(frozen=True, slots=True)
class Home:
    """The buffer and strides of a stored tensor. With strides (4, 1), the element (2, 3) lies at offset 11."""

    buffer: Buffer
    strides: Shape

    def offset(self, index: Sequence[Index]) -> Index:
        return ix.dot(index, self.strides)


class Inliner:
    """Writes a node's element as a graph of scalars, down to loads from the nodes that have a `Home`.

    For `exp(x.t())`, where x has strides (4, 1), the element (i, j) is `exp(x[4*j + i])`: the view is now an address.
    Each rule is a generator that yields the elements it needs, so that a deep graph takes no deep recursion.
    """

    def __init__(self, homes: Mapping[Node, Home]) -> None:
        self._homes = homes
        self._values: dict[_Request, Scalar] = {}
        self.computed: dict[Node, None] = {}

    def value(self, node: Node, index: Shape) -> Scalar:
        return self._run(self._define(node, index, TRUE))

    def reduction(self, node: nodes.Reduce, kept: Shape, reduced: Sequence[ix.Symbol]) -> Scalar:
        """The node's value as a loop over new axes, one for each of its own that has more than one element."""
        self.computed[node] = None
        fresh = iter(reduced)
        point = tuple(0 if node.operands[0].shape[axis] == 1 else next(fresh).expr for axis in node.axes)
        return self._run(self._reduce(node, kept, [point], TRUE, frozenset(reduced)))

    def matmul(self, node: nodes.MatMul, index: Shape, k: ix.Symbol, rows_side: int) -> Scalar:
        """The node's value as a loop over the new axis `k`. Each term has the rows' factor first."""
        self.computed[node] = None
        return self._run(self._matmul(node, index, [k.expr], TRUE, frozenset({k}), rows_side))

    def address(self, shape: Shape, coordinates: Sequence[Node], index: Shape) -> tuple[Shape, list[Scalar]]:
        """Where these coordinates point in a tensor of `shape`, and the checks that they lie inside it."""
        values = [self.value(coordinate, index) for coordinate in coordinates]
        return _resolve(shape, coordinates, values, [TRUE] * len(values))

    def _run(self, steps: _Steps) -> Scalar:
        """The result of a rule, found by answering its requests from an explicit stack. Each answer is remembered."""
        stack: list[tuple[_Request | None, _Steps]] = [(None, steps)]
        answer: Scalar | None = None
        while stack:
            request, steps = stack[-1]
            try:
                wanted = steps.send(answer)  # type: ignore[arg-type]
            except StopIteration as finished:
                answer = finished.value
                stack.pop()
                if request is not None:
                    self._values[request] = finished.value
            else:
                answer = self._values.get(wanted)
                if answer is None:
                    stack.append((wanted, self._define(*wanted)))
        assert answer is not None
        return answer

    def _define(self, node: Node, index: Shape, mask: Scalar) -> _Steps:
        if 0 in node.shape or mask is sc.FALSE:
            return sc.const(0, node.dtype)
        if home := self._homes.get(node):
            return sc.load(home.buffer, home.offset(index), mask)
        self.computed[node] = None
        match node:
            case nodes.Input(position=position):
                return sc.Argument(node.dtype, (), position)
            case nodes.Constant(value=value):
                return sc.const(value, node.dtype)
            case nodes.Iota(value=formula):
                return sc.position(_at(node, index, [formula])[0])
            case nodes.Reindex(index=source):
                return (yield node.operands[0], _at(node, index, source), mask)
            case nodes.Concat():
                return (yield from self._concat(node, index, mask))
            case nodes.Gather(operands=(source_node, *coordinates)):
                masks = [_bearing_on(bare, mask) for bare in (yield from _each(coordinates, index, TRUE))]
                values = []
                for coordinate, own in zip(coordinates, masks, strict=True):
                    values.append((yield coordinate, index, own))
                target, checks = _resolve(source_node.shape, coordinates, values, masks)
                return checked((yield source_node, target, mask), checks)
            case nodes.Reduce():
                lengths = [node.operands[0].shape[axis] for axis in node.axes]
                points = [] if 0 in lengths else list(product(*map(range, lengths)))  # type: ignore[arg-type]
                return (yield from self._reduce(node, index, points, mask, frozenset()))
            case nodes.MatMul():
                depth = node.operands[0].shape[-1]
                assert isinstance(depth, int), "a long matmul must be stored"
                return (yield from self._matmul(node, index, range(depth), mask, frozenset(), 0))
        operands = tuple((yield from _each(node.operands, index, mask)))
        match node:
            case nodes.Elementwise(op=op):
                return sc.apply(op.name, *operands)
            case nodes.Cast(bitwise=bitwise):
                return sc.Convert(node.dtype, operands, bitwise)
            case nodes.Where():
                return sc.choose(*operands)
        raise AssertionError(f"{type(node).__name__} must be stored")

    def _concat(self, node: nodes.Concat, index: Shape, mask: Scalar) -> _Steps:
        """A choice among the pieces, each masked so that it loads nothing outside its own range.

        With pieces of 3 and 5 elements, element i is `a[i] if i <= 2 else b[i - 3]`.
        """
        place, axis = index[node.axis], node.axis
        end = node.shape[axis]
        value: Scalar | None = None
        for piece in reversed(node.operands):
            start = end - piece.shape[axis]
            after_start = TRUE if start == 0 else sc.test(place - start)
            before_end = TRUE if value is None else sc.test(end - 1 - place)
            inside = sc.apply("bitwise_and", mask, sc.apply("bitwise_and", after_start, before_end))
            element = yield piece, (*index[:axis], place - start, *index[axis + 1 :]), inside
            value, end = element if value is None else sc.choose(before_end, element, value), start
        assert value is not None
        return value

    def _reduce(
        self, node: nodes.Reduce, kept: Shape, points: Sequence[Shape], mask: Scalar, over: frozenset[ix.Symbol]
    ) -> _Steps:
        (source,) = node.operands
        terms: list[Scalar] = []
        for point in points:
            index = list(kept)
            for axis, place in zip(node.axes, point, strict=True):
                index.insert(axis, place)
            terms.append((yield source, tuple(index), mask))
            if node.reducer.finds_position:
                terms.append(sc.position(flatten(point, [source.shape[axis] for axis in node.axes])))
        if not points and node.member == "mean":
            return sc.const(float("nan"), node.dtype)
        return sc.member(sc.Accumulate(source.dtype, tuple(terms), node.reducer, over, False), node.member)

    def _matmul(
        self, node: nodes.MatMul, index: Shape, ks: Sequence[Index], mask: Scalar, over: frozenset[ix.Symbol], side: int
    ) -> _Steps:
        (*batch, m, n), (left, right, *addend) = index, node.operands
        terms: list[Scalar] = []
        for k in ks:
            factors = (yield left, (*batch, m, k), mask), (yield right, (*batch, k, n), mask)
            terms += factors[side], factors[1 - side]
        total = sc.member(sc.Accumulate(torch.float32, tuple(terms), DOT, over, False), "value")
        for added in addend:
            extra = sc.convert((yield added, index, mask), torch.float32)
            total = sc.apply("add", _scaled(total, node.alpha), _scaled(extra, node.beta))
        return sc.convert(total, node.dtype)


def _scaled(x: Scalar, factor: float) -> Scalar:
    return x if factor == 1 else sc.apply("mul", x, sc.convert(sc.const(factor, torch.float64), x.dtype))


def checked(value: Scalar, checks: Sequence[Scalar], already: Sequence[Scalar] = ()) -> Scalar:
    """`value`, made to depend on every check that neither it nor the scalars `already` in use depend on."""
    used = set(sc.reachable([value, *already])) if checks else set()
    missing = [check for check in checks if check not in used]
    return sc.After(value.dtype, (value, *missing)) if missing else value


def _bearing_on(value: Scalar, mask: Scalar) -> Scalar:
    """The mask without its conditions on other axes, so that a padded row's index is read once for the row."""
    if isinstance(mask, sc.Apply) and mask.op.name == "bitwise_and":
        return sc.apply("bitwise_and", *(_bearing_on(value, operand) for operand in mask.operands))
    return TRUE if mask.axes and mask.axes.isdisjoint(value.axes) else mask


def _each(operands: Sequence[Node], index: Shape, mask: Scalar) -> Generator[_Request, Scalar, list[Scalar]]:
    values = []
    for operand in operands:
        values.append((yield operand, index, mask))
    return values


def _at(node: Node, index: Shape, formulas: Sequence[Index]) -> Shape:
    """The node's index formulas, taken at `index`. The map (d1, d0 + 1) at (2, 5) gives (5, 3)."""
    values = dict(zip(axes_of(node.shape), index, strict=True))
    return tuple(ix.substitute(formula, values) for formula in formulas)


def _resolve(
    shape: Shape, coordinates: Sequence[Node], values: Sequence[Scalar], masks: Sequence[Scalar]
) -> tuple[Shape, list[Scalar]]:
    """The index that a gather's or a scatter's coordinates give, and the range checks that it needs.

    An iota or a constant that provably lies inside its axis stays a formula, and costs no check.
    """
    index: list[Index] = []
    checks: list[Scalar] = []
    for extent, coordinate, value, mask in zip(shape, coordinates, values, masks, strict=True):
        formula = coordinate.value if isinstance(coordinate, nodes.Iota | nodes.Constant) else -1
        if isinstance(formula, Index) and ix.at_most(0, formula) and ix.at_most(formula, extent - 1):
            assert isinstance(value, sc.Position | sc.Const)
            index.append(value.index if isinstance(value, sc.Position) else int(value.value))
        else:
            check = sc.Checked(torch.int64, (value, mask), extent)
            index.append(check.symbol.expr)
            checks.append(check)
    return tuple(index), checks
