"""Other ways to run a fusion than the default: any proposal, any valid schedule, and smaller GPUs."""

from dataclasses import fields, replace

from fx_fuser.ir import index as ix
from fx_fuser.schedule import proposals
from fx_fuser.schedule.cost import Estimator
from fx_fuser.schedule.problem import Problem
from fx_fuser.schedule.schedule import Algorithm, Residence, Schedule, Tiling
from fx_fuser.schedule.schedulers import in_fewest_passes
from fx_fuser.schedule.schedulers.one_block import in_one_block
from fx_fuser.schedule.search import can_search, search
from fx_fuser.schedule.validate import ScheduleError, validate
from fx_fuser.target import WARP

# With so few SMs, a small tensor gets the schedule of a large one.
TARGETS = {
    "own": {},
    "tiny": {"sm_count": 1, "threads_per_sm": 1024, "l2_bytes": 1 << 10},
    "small": {"sm_count": 4, "l2_bytes": 16 << 10},
    "sm_80": {"arch": 80, "sm_count": 2, "shared_bytes": 48 << 10, "l2_bytes": 4 << 10},
}
_SEARCHED = 0.1
_ATTEMPTS = 300
_MAX_POINTS = 32  # in one thread's tile, which sets the time to build
_MAX_THREADS = 20_000  # beyond one for each element, which sets the time to emulate


def chooser(kind, rng, chosen):
    """`kind` is "default", "proposal" or "random". Every proposal must be valid. `chosen` collects the choices."""

    def choose(problem):
        proposed = list(proposals(problem))
        for schedule in proposed:
            try:
                validate(problem.part, schedule, problem.target, problem.facts.scratch())
            except ScheduleError as error:
                raise AssertionError(f"a proposal is not valid: {error}\n{schedule}") from error
        schedule = proposed[0] if kind == "default" else rng.choice(proposed)
        if kind == "random" and schedule.scheduler == "few_rows" and rng.random() < 0.7:
            schedule = _varied(problem, schedule, rng) or schedule
        elif kind == "random" and not schedule.feed:
            schedule = (_searched if rng.random() < _SEARCHED else random_schedule)(problem, rng) or schedule
        chosen.append(schedule)
        return schedule

    return choose


def random_schedule(problem, rng):
    """Draws know little about what is valid, so that `validate` is tested too."""
    facts = problem.facts
    elements = facts.hint(ix.product(axis.stop for axis in problem.part.axes))
    for _ in range(_ATTEMPTS):
        schedule = _draw(problem, rng)
        schedule = _one_row_each(schedule, problem.nest.row_axes) if problem.part.sorts else schedule
        points = ix.product(tiling.unroll * tiling.vector for tiling in schedule.tilings)
        if points > _MAX_POINTS or facts.hint(schedule.tiles) * schedule.threads > 2 * elements + _MAX_THREADS:
            continue
        if _is_valid(problem, schedule := _with_prologues(problem, schedule)):
            return schedule
    return None


def _searched(problem, rng):
    """Any schedule that the search meets, often with every operand in a patch. Few free draws have useful patches."""
    shortest, estimator = in_fewest_passes(problem), Estimator(problem.part, problem.target, problem.facts)
    if not can_search(shortest) or not (found := search(shortest, estimator, 100)):
        return None
    schedule, part = rng.choice(found).schedule, problem.part
    validate(part, schedule, problem.target, problem.facts.scratch())
    patched = replace(schedule, residences=tuple((x, Residence.PATCH) for x in dict.fromkeys(part.reads + part.writes)))
    patched = replace(patched, stashes=rng.random() < 0.5 and any(tiling.loops for tiling in patched.tilings))
    return patched if rng.random() < 0.7 and _is_valid(problem, patched) else schedule


def _is_valid(problem, schedule):
    """Only a valid schedule leaves its conditions in the facts."""
    try:
        validate(problem.part, schedule, problem.target, problem.facts.scratch())
    except ScheduleError:
        return False
    validate(problem.part, schedule, problem.target, problem.facts)
    return True


def _with_prologues(problem, schedule):
    own = (in_one_block(Problem(x, problem.target, problem.facts), schedule.threads) for x in problem.part.prologue)
    return replace(schedule, prologues=tuple(x for x in own if isinstance(x, Schedule)))


def _varied(problem, schedule, rng):
    """A matmul's proposal with another ring, grid and split along k. Hardly any free draw suits tensor cores."""
    *others, k = schedule.tilings
    varied = replace(
        schedule,
        tilings=(*others, replace(k, blocks=rng.choice((1, 1, 2, 3, 5)))),
        stages=rng.randint(1, 5),
        persistent_blocks=rng.choice((None, 1, 2, 3)),
        residences=tuple(pair for pair in schedule.residences if rng.random() < 0.8),
    )
    return varied if _is_valid(problem, varied) else None


def _draw(problem, rng):
    part = problem.part
    axes = list(problem.order) if rng.random() < 0.6 else rng.sample(part.axes, len(part.axes))
    axes = [axis for axis in axes if axis not in problem.nest.ranks]
    groups = []
    for axis in axes:
        alike = groups and all((axis in over) == (groups[-1][-1] in over) for over in part.reduced)
        if groups and rng.random() < (0.5 if alike else 0.1):
            groups[-1].append(axis)
        else:
            groups.append([axis])
    if not groups or rng.random() < 0.05:
        groups.insert(rng.randint(0, len(groups)), [])
    threads = [rng.choice((1, 1, 1, 2, 3, 4, 5, 8, 16, 32, 64)) for _ in groups]
    while ix.product(threads) % WARP:
        threads[rng.randrange(len(groups))] *= 2
    warps = [rng.choice((1, 1, 2, 3)) if ix.product(threads) == WARP else 1 for _ in groups]
    tilings = [
        _tiling(problem, rng, tuple(group), *counts) for group, *counts in zip(groups, threads, warps, strict=True)
    ]
    if rng.random() < 0.3:
        last, direct = tilings[-1], [access for access in part.accesses if len(access.operands) == 1]
        start = ix.substitute(rng.choice(direct).index, dict.fromkeys(last.axes, 0)) if direct else 0
        tilings[-1] = _covering(problem, rng, replace(last, vector=rng.choice((2, 4, 8)), peel=start))
    flags = {field.name: rng.random() < 0.3 for field in fields(Schedule) if field.type is bool}
    placed = rng.sample(part.reads, rng.randint(0, len(part.reads))) if rng.random() < 0.5 else ()
    residences = tuple((buffer, rng.choice([*Residence, Residence.RING])) for buffer in placed)
    if rng.random() < 0.3:
        residences = tuple((x, Residence.PATCH) for x in dict.fromkeys(part.reads + part.writes) if rng.random() < 0.8)
    return Schedule(
        "random",
        tuple(tilings),
        **flags,
        algorithm=rng.choice(list(Algorithm)),
        residences=residences,
        stages=rng.randint(1, 4),
        persistent_blocks=rng.choice((None, None, None, 1, 3)),
    )


def _one_row_each(schedule, row):
    """The schedule with one row for each thread, which a sort needs and hardly any draw has."""
    tilings = [x if x.within(row) else Tiling(x.axes, threads=x.threads) for x in schedule.tilings]
    return replace(schedule, tilings=tuple(tilings))


def _tiling(problem, rng, axes, threads, warps):
    tiling = Tiling(axes, threads=threads, warps=warps, unroll=rng.choice((1, 1, 1, 2, 3, 4)))
    vector = rng.choice([length for length in (1, 1, 2, 3, 4, 8, 16) if ix.divides(length, tiling.extent)])
    return _covering(problem, rng, replace(tiling, vector=vector))


def _covering(problem, rng, tiling):
    """Blocks and steps that reach the end, sometimes with room to spare."""
    tiles = max(1, -(-problem.facts.hint(tiling.vectors) // tiling.tile)) + (rng.random() < 0.1)
    few = rng.choice((1, 1, 1, 2, 3, 4))
    blocks, steps = rng.choice(((None, 1), (tiles, 1), (few, None), (few, -(-tiles // few))))
    return replace(tiling, blocks=blocks, steps=steps)
