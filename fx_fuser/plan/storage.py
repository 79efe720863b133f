"""Which values reach memory. Every other value is computed again wherever it is needed.

Storing is only a first guess: when a value's producer and consumers are later merged, the store goes away.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from fx_fuser.ir import index as ix
from fx_fuser.ir.facts import Facts
from fx_fuser.ir.tensor.build import MAX_REPETITION, repetition
from fx_fuser.ir.tensor.matmul import FEW_ROWS, rows_side
from fx_fuser.ir.tensor.nodes import (
    Cast,
    Concat,
    Constant,
    Elementwise,
    Fusion,
    Gather,
    Input,
    Iota,
    MatMul,
    Node,
    Reduce,
    Reindex,
    Scan,
    Scatter,
    Sort,
    Where,
    axes_of,
)
from fx_fuser.ir.traversal import postorder

SMALL_REDUCTION = 16  # up to this many elements are reduced in straight-line code
WIDE_CONCAT = 8  # past this many pieces, each piece is written on its own
_MAX_DEPTH = 160  # nodes in a chain: compile time grows faster than a kernel's length
_MAX_SOURCES = 48  # tensors that one value reads
_MAX_INDICES = 5  # at which one consumer takes a value: a chain of shifts doubles them at each link
_MAX_COPIES = 64  # of a value's code in one consumer
_LEAST_STAGE = 128  # elements for each partial result, which makes its traffic negligible
_MAX_REPETITION = 4 * MAX_REPETITION
_MANY_RESULTS = 1 << 18
_COSTLY = 12  # instructions
_LOOKUP = 80  # what an index's load and check, and the wait for it, are worth in instructions
_MANY_REPEATS = 32
_LAUNCH_INSTRUCTIONS = 1 << 28  # about what the GPU executes in the time of a few launches
_INSTRUCTIONS_PER_BYTE = 8  # what it executes while it moves a byte


@dataclass(frozen=True, slots=True)
class _Cone:
    """What it takes to compute a value from memory: the tensors read, the instructions and the longest chain."""

    sources: frozenset[Node]
    cost: int
    depth: int
    repetition: float = 1  # of an axis in the longest index, if nothing simplifies


@dataclass(frozen=True, slots=True)
class _Use:
    """One way in which a stored value needs another."""

    root: Node
    route: int = 0  # tells apart the chains of index maps between the two
    copies: int = 1  # how often the code is written out
    repeats: float = 1  # how often each element is computed
    lookups: float = 1  # how often gathers fetch each element, on average. Unlike a broadcast, each goes to memory.
    is_broadcast: bool = False  # the root's own consumers read each of its elements several times
    varies_last: bool = True  # no broadcast runs along the last axis, where a thread would compute it only once


def reduced_count(node: Reduce | MatMul) -> ix.Index:
    """How many elements go into each result: 12 for axes (0, 2) of the shape [3, 5, 4]."""
    axes = node.axes if isinstance(node, Reduce) else (-1,)
    return ix.product(node.operands[0].shape[axis] for axis in axes)


def generated_side(node: MatMul, facts: Facts) -> int | None:
    """The operand that holds the few rows if this variant generates the matmul, or None if it calls the library."""
    return 0 if reduced_count(node) == 0 else rows_side(node, lambda size: facts.fits(size, FEW_ROWS))


def stored_nodes(fusion: Fusion, facts: Facts) -> set[Node]:
    """The nodes whose consumers load them."""
    stored = {output.value for output in fusion.outputs if not _is_free(output.value)}
    stored |= {node for node in fusion.nodes if _needs_own_loop(node)}
    stored |= _read_before_scatters(fusion, facts)
    stored |= {x for node in fusion.nodes if isinstance(node, MatMul) for x in _stored_for(node, facts)}
    cones = _measure_cones(fusion, stored)
    uses: dict[Node, set[_Use]] = defaultdict(set)
    for output in fusion.outputs:
        uses[output.value].add(_Use(output.value))
    routes: dict[tuple[int, Node], int] = {}
    beside = _read_beside(fusion, stored, cones)
    for node in reversed(fusion.nodes):
        own = uses.pop(node)
        if node in stored or (not _is_free(node) and _worth_storing(node, own, cones[node], beside[node], facts)):
            stored.add(node)
            own = {_Use(node, is_broadcast=any(use.repeats > 1 for use in own))}
        for place, operand in enumerate(node.operands):
            uses[operand] |= {_through(node, place, use, routes, facts) for use in own}
    return stored


def pads_rows(node: Concat) -> bool:
    """Whether a concat only pads the whole result of a norm or a scan, which can then store it as a piece."""

    def inlined(x: Node) -> tuple[Node, ...]:
        return () if isinstance(x, Reduce | Scan) else x.operands

    def is_constant(x: Node) -> bool:
        return not any(isinstance(y, Input) for y in postorder([x], lambda y: y.operands))

    match [piece for piece in node.operands if not is_constant(piece)]:
        case [piece]:
            rows = (x.operands[0] for x in postorder([piece], inlined) if isinstance(x, Reduce | Scan))
            return any(ix.product(x.shape) == ix.product(piece.shape) for x in rows)
    return False


def first_stages(fusion: Fusion, facts: Facts) -> dict[Node, tuple[int, ...]]:
    """The reductions to take in two stages, each with the axes of its first.

    Those are the axes of another reduction of the same shape, whose reads the first stage can then share. Beside
    `x.sum(1)`, `x.sum((0, 1))` becomes `x.sum(1).sum(0)`.
    """
    reductions = [node for node in fusion.nodes if isinstance(node, Reduce)]
    long: dict[ix.Shape, dict[tuple[int, ...], None]] = defaultdict(dict)
    for node in reductions:
        if facts.hint(reduced_count(node)) >= _LEAST_STAGE:
            long[node.operands[0].shape][node.axes] = None
    stages: dict[Node, tuple[int, ...]] = {}
    for node in (node for node in reductions if node.reducer.combine and reduced_count(node) != 0):
        shape = node.operands[0].shape
        for axes in long[shape]:
            if set(axes) < set(node.axes) and any(shape[axis] != 1 for axis in node.axes if axis not in axes):
                stages.setdefault(node, axes)
    return stages


def _read_before_scatters(fusion: Fusion, facts: Facts) -> set[Node]:
    """The updates and coordinates that read what their scatter could overwrite in place, as in `x[i] += 1`."""
    written = {output.into for output in fusion.outputs}
    found: set[Node] = set()
    for node in fusion.nodes:
        base, *operands = node.operands or (node,)
        if isinstance(node, Scatter) and (base in written or isinstance(base, Scatter)):
            small = (x for x in operands if 2 * _count(x, facts) <= _count(base, facts))
            found.update(x for x in small if base in postorder([x], lambda y: () if _needs_own_loop(y) else y.operands))
    return found


def _stored_for(node: MatMul, facts: Facts) -> list[Node]:
    """What a matmul needs in memory. For the library that is everything; a kernel would redo its rows for each tile."""
    side = generated_side(node, facts)
    bases = [node, *node.operands] if side is None else [node.operands[side]]
    while any(isinstance(x, Reindex) for x in bases):
        bases = [x.operands[0] if isinstance(x, Reindex) else x for x in bases]
    return [x for x in bases if not _is_free(x)]


def _is_free(node: Node) -> bool:
    """Whether a node takes no arithmetic on data, so that storing it could save nothing."""
    return isinstance(node, Input | Constant | Iota | Reindex)


def _needs_own_loop(node: Node) -> bool:
    """Whether a node cannot be inlined into its consumer as straight-line code."""
    if isinstance(node, Reduce | MatMul):
        count = reduced_count(node)
        return not isinstance(count, int) or count > SMALL_REDUCTION
    return isinstance(node, Scan | Sort | Scatter) or (isinstance(node, Concat) and len(node.operands) > WIDE_CONCAT)


def _measure_cones(fusion: Fusion, stored: set[Node]) -> dict[Node, _Cone]:
    """The cone of each node. A value whose cone has outgrown one kernel is added to `stored` on the way."""
    cones: dict[Node, _Cone] = {}

    def seen_from_above(operand: Node) -> _Cone:
        return _Cone(frozenset({operand}), 0, 0) if operand in stored or isinstance(operand, Input) else cones[operand]

    for node in fusion.nodes:
        own = repetition(node)
        if own > 1:
            stored.update(x for x in node.operands if own * seen_from_above(x).repetition > _MAX_REPETITION)
        below = list(map(seen_from_above, dict.fromkeys(node.operands)))
        sources = frozenset[Node]().union(*(cone.sources for cone in below))
        cost = min(1000, sum(cone.cost for cone in below) + (node.op.cost if isinstance(node, Elementwise) else 0))
        depth = max((cone.depth for cone in below), default=0) + (not _is_free(node))
        cones[node] = _Cone(sources, cost, depth, own * max((cone.repetition for cone in below), default=1))
        if not _is_free(node) and (depth > _MAX_DEPTH or len(sources) > _MAX_SOURCES):
            stored.add(node)
    return cones


def _read_beside(fusion: Fusion, stored: set[Node], cones: dict[Node, _Cone]) -> dict[Node, frozenset[Node]]:
    """For each value, the tensors that all its users read anyway. In `where(i < 0, i + n, i)`, `i < 0` has `i`."""
    beside: dict[Node, frozenset[Node]] = defaultdict(frozenset)
    for user in fusion.nodes:
        operands = set(user.operands) if isinstance(user, Elementwise | Where) else set()
        read = {x: frozenset({x}) if x in stored or isinstance(x, Input) else cones[x].sources for x in operands}
        for node in user.operands:
            others = frozenset[Node]().union(*(sources for x, sources in read.items() if x is not node))
            beside[node] = beside[node] & others if node in beside else others
    return beside


def _through(node: Node, place: int, use: _Use, routes: dict[tuple[int, Node], int], facts: Facts) -> _Use:
    """The use of `node`, as an operand sees it. A broadcast from [8] to [8, 100] makes `repeats` 100 times larger."""
    if isinstance(node, Gather) and place == 0:
        return replace(use, lookups=use.lookups * _count(node, facts) / max(1, _count(node.operands[0], facts)))
    if isinstance(node, Reindex | Concat):
        route = routes.setdefault((use.route, node), len(routes) + 1)
        spread = _count(node, facts) / max(1, _count(node.operands[0], facts)) if isinstance(node, Reindex) else 1
        last = axes_of(node.shape)[-1:]
        is_flat = spread > 1 and isinstance(node, Reindex) and all(ix.symbols(x).isdisjoint(last) for x in node.index)
        return replace(
            use, route=route, repeats=use.repeats * max(1, spread), varies_last=use.varies_last and not is_flat
        )
    if isinstance(node, Reduce | MatMul) and not _needs_own_loop(node):
        return replace(use, copies=use.copies * facts.hint(reduced_count(node)))
    return use


def _worth_storing(node: Node, uses: set[_Use], cone: _Cone, beside: frozenset[Node], facts: Facts) -> bool:
    """Whether writing a value once and loading it beats computing it again for each of its uses."""
    indices = Counter(use.root for use in uses)
    copies = Counter[Node]()
    for use in uses:
        copies[use.root] += use.copies * (facts.hint(reduced_count(node)) if isinstance(node, Reduce | MatMul) else 1)
    if max(indices.values()) > _MAX_INDICES or max(copies.values()) > _MAX_COPIES:
        return True

    count, repeats = _count(node, facts), max(use.repeats for use in uses)
    if repeats > 1 and isinstance(node, Reduce | MatMul):
        return True
    if isinstance(node, Reduce) and any(use.is_broadcast and _count(use.root, facts) == count for use in uses):
        return True  # as a loop, it can share its rows with those consumers
    if isinstance(node, Reduce) and count >= _MANY_RESULTS and any(_reduces_alike(node, s) for s in cone.sources):
        return True  # as a loop, it can share the norm's pass over the data
    if isinstance(node, Cast) and isinstance(node.operands[0], Scan):
        return node.dtype.itemsize < node.operands[0].dtype.itemsize  # the scan then stores fewer bytes
    if isinstance(node, Gather) and any(use.varies_last and use.repeats >= _MANY_REPEATS for use in uses):
        return count * repeats * _LOOKUP > _LAUNCH_INSTRUCTIONS  # such as the biases that all windows share
    if repeats >= 4:
        finishes_reduction = any(isinstance(s, Reduce) and _count(s, facts) == count for s in cone.sources)
        if finishes_reduction or (cone.cost >= _COSTLY and cone.cost * count * repeats > _LAUNCH_INSTRUCTIONS):
            return True

    if isinstance(node, MatMul) and len(uses) > 1:
        return True
    if any(isinstance(root, MatMul) for root in indices):  # no merge would take this store away again
        # Matmuls of different depths share no kernel, so each would stream all the sources again.
        depths = {reduced_count(root) for root in indices if isinstance(root, MatMul)}
        is_mixed = sum(_count(source, facts) >= count for source in cone.sources) > 1
        return is_mixed and len(depths) > 1 and count >= _MANY_RESULTS

    # Each walk over the value after the first reads the sources again, or else all read one copy that was written once.
    # Reductions over the same axes make one walk, for they will merge.
    by_consumer: dict[object, float] = defaultdict(float)
    for use in uses:
        consumer = (use.root.operands[0].shape, use.root.axes) if isinstance(use.root, Reduce) else use.root
        by_consumer[consumer] = max(by_consumer[consumer], use.lookups)
    read = sum(min(count, _count(s, facts)) * s.dtype.itemsize for s in cone.sources - beside)

    def saved_bytes(walks: float, bytes_of_a_walk: float) -> float:
        return (walks - 1) * bytes_of_a_walk - (walks + 1) * count * node.dtype.itemsize

    if max(by_consumer.values()) > 1:  # the store then takes a launch, since nothing merges into a gather
        work = read + count * cone.cost / _INSTRUCTIONS_PER_BYTE
        if saved_bytes(sum(by_consumer.values()), work) > _LAUNCH_INSTRUCTIONS / _INSTRUCTIONS_PER_BYTE:
            return True
    if repeats >= 4 and isinstance(node, Elementwise) and node.op.name == "lt" and cone.cost == 1:
        return False  # the sign of a row's index, which its consumers read anyway
    walks = sum(min(1, lookups) for lookups in by_consumer.values())
    return saved_bytes(walks, read) > 0 or (len(by_consumer) - 1) * cone.depth > _MAX_DEPTH


def _reduces_alike(node: Reduce, other: Node) -> bool:
    return isinstance(other, Reduce) and other.operands[0].shape == node.operands[0].shape


def _count(node: Node, facts: Facts) -> int:
    return facts.hint(ix.product(node.shape))
