"""The passes over a row: what they share, and two rewrites, each inside one compound op, that change their number."""

from collections import defaultdict

from fx_fuser.ir.dtypes import compute_dtype
from fx_fuser.ir.index import Symbol
from fx_fuser.ir.loop import scalars as sc
from fx_fuser.ir.loop.part import Part, extent
from fx_fuser.ir.loop.scalars import Accumulate, Scalar
from fx_fuser.ir.reducers import MAX, SOFTMAX, SUM, WELFORD
from fx_fuser.ir.traversal import postorder
from fx_fuser.schedule.schedule import Schedule


def row_axes(part: Part, schedule: Schedule) -> frozenset[Symbol]:
    """The axes that a pass walks. Of two reduced sets it is the one with the last tiling, and then the larger."""
    if part.scanned:
        return frozenset([part.scanned])
    return max(part.reduced, key=lambda over: (schedule.tilings[-1].within(over), len(over)), default=frozenset())


def reused_values(part: Part, row: frozenset[Symbol]) -> dict[int, list[Scalar]]:
    """For each pass, counted from one, the values of each element that it computes and a later pass needs."""
    last: list[Scalar] = [store for store in part.stores if all(store.axes & over for over in part.reduced)]
    roots: dict[int, list[Scalar]] = defaultdict(list)
    for state in part.reductions:
        (roots[state.stage] if state.over <= row else last).extend(state.operands)
    roots[max([*roots, *(root.stage + 1 for root in last)])] += last

    first_pass: dict[Scalar, int] = {}
    reused: dict[int, dict[Scalar, None]] = defaultdict(dict)

    def is_reused(value: Scalar) -> bool:
        return value in first_pass and not value.axes.isdisjoint(row) and _takes_work(value)

    def needed(value: Scalar) -> tuple[Scalar, ...]:
        is_finished = value.axes.isdisjoint(row) or (isinstance(value, Accumulate) and value.over)
        return () if is_finished or is_reused(value) else value.operands

    for number in sorted(roots):
        values = postorder(roots[number], needed)
        for value in filter(is_reused, values):
            reused[first_pass[value]][value] = None
        first_pass = dict.fromkeys(values, number) | first_pass
    return {number: list(values) for number, values in reused.items()}


def _takes_work(value: Scalar) -> bool:
    if isinstance(value, sc.Convert):
        return value.bitwise or compute_dtype(value.operands[0].dtype) != value.dtype
    return isinstance(value, sc.Apply | sc.Choose)


def suited(part: Part, schedule: Schedule) -> Part:
    """The form of the part that the schedule runs best."""
    in_registers = not any(tiling.loops for tiling in schedule.tilings) and not schedule.cluster
    if schedule.scheduler == "normalization" and in_registers:
        return with_two_pass_variance(part)
    return with_online_softmax(part)


def with_two_pass_variance(part: Part) -> Part:
    """Where the row is in registers a second pass is free, and two plain sums are cheaper than Welford's update."""
    while state := next((s for s in part.reductions if s.reducer is WELFORD and not s.merges), None):
        count = sc.convert(sc.position(extent(state.over) * len(state.operands)), state.dtype)
        mean = sc.apply("div", _sum(state, state.operands), count)
        distances = [sc.apply("sub", element, mean) for element in state.operands]
        m2 = _sum(state, tuple(sc.apply("mul", distance, distance) for distance in distances))
        part = part.replacing({sc.member(state, "mean"): mean, sc.member(state, "m2"): m2})
    return part


def with_online_softmax(part: Part) -> Part:
    """Find a maximum and the sum of `exp(x - maximum)` in one pass, by rescaling the sum when the maximum grows."""
    for peak in (state for state in part.reductions if state.reducer is MAX and state.dtype.is_floating_point):
        top = sc.member(peak, "value")
        total = _sum(peak, tuple(sc.apply("fast_exp", sc.apply("sub", x, top)) for x in peak.operands))
        if total in part.scalars:
            both = Accumulate(peak.dtype, peak.operands, SOFTMAX, peak.over, False)
            new_top = sc.member(both, "max")
            # The plain sum is NaN where the maximum is infinite.
            new_total = sc.apply("add", sc.member(both, "sum"), sc.apply("sub", new_top, new_top))
            return with_online_softmax(part.replacing({top: new_top, total: new_total}))
    return part


def _sum(like: Accumulate, terms: tuple[Scalar, ...]) -> Scalar:
    return sc.member(Accumulate(like.dtype, terms, SUM, like.over, False), "value")
