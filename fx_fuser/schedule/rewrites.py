"""Two rewrites, each inside one compound op, that trade passes over a row against arithmetic."""

from fx_fuser.ir.loop import scalars as sc
from fx_fuser.ir.loop.part import Part, extent
from fx_fuser.ir.loop.scalars import Accumulate, Scalar
from fx_fuser.ir.reducers import MAX, SOFTMAX, SUM, WELFORD
from fx_fuser.schedule.schedule import Algorithm, Schedule


def suited(part: Part, schedule: Schedule) -> Part:
    """The part in the form that the schedule's algorithm names."""
    match schedule.algorithm:
        case Algorithm.FEWEST_PASSES:
            return with_online_softmax(part)
        case Algorithm.LEAST_ARITHMETIC:
            return with_two_pass_variance(part)


def with_two_pass_variance(part: Part) -> Part:
    """The part with each variance as two plain sums, which are cheaper than Welford's update but take two passes."""
    while state := next((s for s in part.reductions if s.reducer is WELFORD and not s.merges), None):
        count = sc.convert(sc.position(extent(state.over) * len(state.operands)), state.dtype)
        mean = sc.apply("div", _sum(state, state.operands), count)
        distances = [sc.apply("sub", element, mean) for element in state.operands]
        m2 = _sum(state, tuple(sc.apply("mul", distance, distance) for distance in distances))
        part = part.replacing({sc.member(state, "mean"): mean, sc.member(state, "m2"): m2})
    return part


def with_online_softmax(part: Part) -> Part:
    """The part with a maximum and the sum of `exp(x - maximum)` in one pass, by rescaling as the maximum grows."""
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
