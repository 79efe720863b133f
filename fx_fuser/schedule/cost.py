"""How long a part would take under a schedule, estimated from what it asks of each of the GPU's resources.

`Usage` counts: bytes from DRAM and from L2, turns of the load/store unit, instructions, and the waits of one block.
`microseconds` weighs those by the `Rates` of the target. The busiest resource sets the time, and the others add to it
as they come close.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil, gcd, log2, prod

from fx_fuser.ir.facts import Facts
from fx_fuser.ir.loop.nest import Nest, Scanning
from fx_fuser.ir.loop.part import Part, extent
from fx_fuser.ir.loop.scalars import Access, Buffer, Load, Store
from fx_fuser.plan.access import traffic
from fx_fuser.schedule.patches import Patch, bank_conflicts, has_edges, lanes_of, patches_of, serve_all_passes
from fx_fuser.schedule.residence import loops_along_rows
from fx_fuser.schedule.resources import shared_bytes, state_bytes
from fx_fuser.schedule.reuse import stashed_values
from fx_fuser.schedule.rewrites import suited
from fx_fuser.schedule.schedule import Algorithm, Schedule, nest_under
from fx_fuser.schedule.teams import team_shape
from fx_fuser.schedule.work import Stream, Variation, Work, merge_instructions, work_of
from fx_fuser.target import (
    ASYNC_BYTES,
    LINE_BYTES,
    REGISTER_FILE,
    RESERVED_SHARED_BYTES,
    SECTOR_BYTES,
    VECTOR_BYTES,
    WARP,
    Target,
)

_BURST_BYTES = 64  # the least that DRAM delivers
_WORD_BYTES = 4
_BEST_SLOWDOWN = 1.05  # of a good kernel, against a plain copy
_STAYS_IN_L2 = 8  # a tensor of up to this fraction of it, while larger ones stream past
_BLOCKS_PER_SM = 32
_SPARE_REGISTERS = 24  # for addresses and the values in flight
_PATCH_REGISTERS = 12  # for the addresses of pieces
_REGISTER_ERROR = 1.25  # how far ptxas may exceed the count, and how far it can stay below when it is told to
_SPILL_TURNS = 8  # for each register
_LOADS_IN_FLIGHT = 12  # of a thread, however many it could have
_START_INSTRUCTIONS = 25  # in which a thread finds its place
_PIECE_INSTRUCTIONS = 22  # to find and copy a piece of a patch
_EDGE_INSTRUCTIONS = 20  # to store one element beside a stretch's whole pieces


@dataclass(slots=True)
class Usage:
    """What one block asks for, and how many blocks there are."""

    blocks: int
    warps: int
    registers: float = _SPARE_REGISTERS  # of a thread
    resident: int = 1  # blocks on an SM at once
    dram_bytes: float = 0
    unused_bytes: float = 0  # the rest of the bursts that it touches, which are for its neighbours
    unstored_bytes: float = 0  # the rest of the sectors that it stores to, which L2 has to fetch
    sectors: float = 0  # between L2 and the SM
    lines: float = 0  # that those lie in
    stored_lines: float = 0  # the same, for stores alone
    turns: float = 0  # of the load/store unit, which takes one line or one word of each bank at a time
    instructions: float = _START_INSTRUCTIONS  # of a thread
    trips: float = 0  # to global memory, one after the other
    steps: int = 1  # of its loops, in all passes
    late_loads: float = 0  # of a thread, that ptxas starts only when others of their step have arrived
    peer_reads: float = 0  # of a word by a warp, from the other blocks of its cluster
    barriers: float = 0
    cluster_barriers: float = 0
    cluster: int = 1
    launches: int = 1


def microseconds(usage: Usage, target: Target) -> float:
    rates, blocks = target.rates, usage.blocks
    # Neighbours that loop drift apart, and then L2 no longer has the burst that one of them fetched.
    twice = rates.fetched_twice if usage.steps == 1 else rates.fetched_twice_in_loops
    memory = (usage.dram_bytes + twice * usage.unused_bytes + usage.unstored_bytes) / rates.dram_bytes
    crossbar = usage.sectors * rates.sector + usage.lines * rates.line + usage.stored_lines * rates.stored_line
    unit = usage.turns * rates.turn + usage.peer_reads * rates.peer_read
    issue = usage.warps * usage.instructions * rates.issue

    alone = max(issue, usage.instructions * rates.dependent_issue) + unit * rates.exposed_turns
    life = rates.block_life + alone / rates.cycles
    life += usage.trips * rates.trip + usage.steps * rates.step + usage.late_loads * rates.late_load
    life += usage.barriers * rates.barrier + usage.cluster_barriers * rates.cluster_barrier
    on_busiest = ceil(blocks / (target.sm_count * (rates.cluster_share if usage.cluster > 2 else 1)))
    waves = max(1, on_busiest / usage.resident)
    on_sm = (on_busiest * cycles / rates.cycles for cycles in (crossbar, unit + issue))
    demands = blocks * memory, *on_sm, blocks * rates.block_start, life * waves
    together = sum(time**rates.overlap for time in demands) ** (1 / rates.overlap)
    tail = rates.tail * life / (usage.steps if waves == 1 else 1)  # a single wave ends together
    return rates.launch + (usage.launches - 1) * rates.next_launch + together + tail


def bytes_of(part: Part, facts: Facts) -> dict[tuple[type, Buffer], int]:
    """The least that a part must move, for each buffer that it loads or stores."""
    sizes: dict[tuple[type, Buffer], int] = defaultdict(int)
    for access in part.accesses:
        key, whole = (type(access), access.buffer), facts.hint(access.buffer.span) * access.dtype.itemsize
        sizes[key] = min(whole, sizes[key] + traffic(access, facts))
    return sizes


def floor_microseconds(part: Part, target: Target, facts: Facts) -> float:
    """About the least that any schedule takes."""
    return target.rates.launch + _BEST_SLOWDOWN * sum(bytes_of(part, facts).values()) / target.rates.dram_bytes


class Estimator:
    """Estimates for one part. What several schedules have in common is worked out once."""

    def __init__(self, part: Part, target: Target, facts: Facts) -> None:
        self.part, self.target, self.facts = part, target, facts
        self.extents = {axis: max(1, facts.hint(extent([axis]))) for axis in part.axes}
        self.footprints: dict[object, float] = {}
        self._forms: dict[Algorithm, Part] = {}
        self._works: dict[object, Work] = {}

    def nest(self, schedule: Schedule) -> Nest | None:
        if schedule.algorithm not in self._forms:
            self._forms[schedule.algorithm] = suited(self.part, schedule)
        return nest if isinstance(nest := nest_under(self._forms[schedule.algorithm], schedule), Nest) else None

    def usage(self, schedule: Schedule) -> Usage:
        return _Tally(self, *self._work(schedule), schedule).usage

    def is_streamlined(self, schedule: Schedule) -> bool:
        """Whether every large operand moves once, in wide vectors along the last tiling."""
        nest, work = self._work(schedule)
        last = schedule.tilings[-1]
        if not schedule.staged and nest.passes > 1 and loops_along_rows(nest, schedule):
            return False
        large = (stream for stream in work.streams if self.part.covers(stream.leader))
        runs = [(run, variation) for stream in large for run, variation in stream.runs.items()]
        is_wide = any(run.width * run.buffer.dtype.itemsize == VECTOR_BYTES for run, _ in runs)
        return is_wide and all(run.length == last.vector and run.width >= 4 and v[-1] == 1 for run, v in runs)

    def _work(self, schedule: Schedule) -> tuple[Nest, Work]:
        nest = self.nest(schedule)
        assert nest is not None
        key = (
            schedule.algorithm,
            stashes := schedule.stashes or schedule.staged,  # which leaves its values in the place of its loads
            *((tiling.axes, tiling.vector, tiling.peel) for tiling in schedule.tilings),
        )
        if key not in self._works:
            self._works[key] = work_of(nest, schedule.tilings, stashes, self.facts)
        return nest, self._works[key]

    def microseconds(self, schedule: Schedule) -> float:
        """Infinite if a block does not fit on an SM."""
        usage = self.usage(schedule)
        return microseconds(usage, self.target) if usage.resident else float("inf")


class _Tally:
    """Adds up the usage of one schedule."""

    def __init__(self, estimator: Estimator, nest: Nest, work: Work, schedule: Schedule) -> None:
        self._nest, self._schedule, self._tilings = nest, schedule, schedule.tilings
        self._target, self._facts, self._extents = estimator.target, estimator.facts, estimator.extents
        self._footprints = estimator.footprints
        self._lengths = [prod(self._extents[axis] for axis in tiling.axes) for tiling in self._tilings]
        tiles = [-(-max(1, n // t.vector) // t.tile) for t, n in zip(self._tilings, self._lengths, strict=True)]
        self._blocks = [tiling.blocks or count for tiling, count in zip(self._tilings, tiles, strict=True)]
        self._steps = [-(-count // blocks) for count, blocks in zip(tiles, self._blocks, strict=True)]
        self._sides = [tiling.tile * tiling.vector for tiling in self._tilings]
        self._lanes = lanes_of(self._tilings)
        self._walks_again = nest.passes > 1 and loops_along_rows(nest, schedule)
        self._rows = prod(n for t, n in zip(self._tilings, self._steps, strict=True) if not t.within(nest.row_axes))
        self.usage = usage = Usage(prod(self._blocks), schedule.threads // WARP)

        keeps = not (self._walks_again or schedule.recompute)
        counts = work.once if keeps else work.in_each_pass
        usage.instructions += sum(count * self._times(variation) for variation, count in counts.items())
        patches = patches_of(nest, schedule)
        patched = {access: patch for patch in patches for access in patch.accesses}
        for stream in work.streams:
            self._runs(stream, patched.get(stream.leader))
        kept = sum(self._in_step(variation) * registers for variation, registers in work.kept)
        usage.registers = max(usage.registers, _SPARE_REGISTERS + keeps * kept)
        usage.registers += _PATCH_REGISTERS * bool(patches)
        self._teams()
        for patch in patches:
            self._copies(patch)
        for value in stashed_values(nest) if schedule.stashes else ():
            words = prod(tiling.unroll * tiling.vector for tiling in self._tilings) * value.dtype.itemsize / 4
            usage.instructions += prod(self._steps) * words * nest.passes * (0.25 + 2 * (value.dtype.itemsize < 4))
            usage.turns += prod(self._steps) * words * nest.passes * usage.warps
        self._occupy(shared_bytes(nest, schedule, patches))
        self._memory(work.streams, patched)
        usage.steps = prod(self._steps) * (nest.passes if self._walks_again else 1)
        direct = (
            x for x in work.streams if isinstance(x.leader, Load) and x.leader not in patched and self._is_large(x)
        )
        loads = sum(run.length // run.width * self._in_step(v) for x in direct for run, v in x.runs.items())
        usage.late_loads = max(0, loads - _LOADS_IN_FLIGHT) * prod(self._steps)

    def _in_step(self, variation: Variation) -> int:
        """How many of a value a thread has in one step."""
        return prod(t.unroll * t.vector ** (v - 1) for t, v in zip(self._tilings, variation, strict=True) if v)

    def _times(self, variation: Variation) -> int:
        return self._in_step(variation) * prod(n for n, v in zip(self._steps, variation, strict=True) if v)

    def _teams(self) -> None:
        """Count the states, and the shuffles and slots by which teams bring them together."""
        nest, usage = self._nest, self.usage
        for level in nest.levels:
            shape = team_shape(self._schedule, level.axes)
            held = prod(t.unroll * t.vector for t in self._tilings if not t.within(level.axes))
            shuffles, met = log2(shape.lanes), shape.size // shape.lanes * shape.blocks
            if isinstance(level, Scanning):
                times = (
                    len(level.prefixes) * held * self._times(tuple(int(t.within(level.axes)) for t in self._tilings))
                )
                exchanges = shuffles + 2 * (shape.lanes > 1) + met * bool(shape.slots)
                usage.registers += held + prod(t.vector for t in self._tilings)
                usage.instructions += times * exchanges * 3
                usage.turns += times * exchanges * usage.warps
                usage.barriers += times * 2 * bool(shape.slots)
                continue
            times = held * (1 if level is nest.columns else self._rows)
            adds_up = shape.adds_up(held)
            reads = 1 + shape.blocks / shape.lanes if adds_up else shape.reads * bool(shape.slots)
            for state in level.states:
                words = -(-state_bytes(state) // 4)
                usage.registers += held * words
                usage.instructions += times * (shuffles + reads) * (words + merge_instructions(state.reducer))
                usage.turns += times * (shuffles + reads) * words * usage.warps
                usage.peer_reads += held * words * shape.slots * shape.blocks * (shape.blocks > 1) / WARP
            meetings = times // held * len({state.depth for state in level.states}) * bool(shape.slots)
            usage.barriers, usage.cluster = usage.barriers + meetings * (1 + adds_up), max(usage.cluster, shape.blocks)
            usage.cluster_barriers += meetings * (shape.blocks > 1)
            is_split = any(n > 1 for t, n in zip(self._tilings, self._blocks, strict=True) if t.within(level.axes))
            if is_split and not self._schedule.cluster:
                results = self._schedule.threads // shape.size * held
                usage.launches, usage.dram_bytes = 2, 2 * results * sum(map(state_bytes, level.states))

    def _is_large(self, stream: Stream) -> bool:
        return self._nest.part.covers(stream.leader)

    def _is_staged(self, stream: Stream) -> bool:
        return self._schedule.staged and isinstance(stream.leader, Load) and self._is_large(stream)

    def _runs(self, stream: Stream, patch: Patch | None) -> None:
        """Count the instructions by which each thread moves its runs."""
        usage, size, is_load = self.usage, stream.leader.dtype.itemsize, isinstance(stream.leader, Load)
        passes = stream.passes if self._walks_again else 1
        spaced = [(count, tiling.vector) for count, tiling in zip(self._lanes, self._tilings, strict=True)]
        digits = self._digits(stream, spaced)
        is_ragged = any(n % side for n, side in zip(self._lengths, self._sides, strict=True))
        lines: dict[int, float] = {}
        for run, variation in stream.runs.items():
            moves = run.length // run.width * self._times(variation)
            if is_load:
                ahead = 2.5 if self._schedule.prefetch and not self._schedule.rings_rows else 1
                is_late = patch and (self._nest.passes == 1 or self._walks_again)  # read one unrolled copy at a time
                held = self._in_step(variation) / (prod(tiling.unroll for tiling in self._tilings) if is_late else 1)
                usage.registers += ahead * held * max(run.length // run.width, run.length * size / 4)
            if patch:
                usage.instructions += passes * moves * 2
                usage.turns += passes * moves * usage.warps * bank_conflicts(patch, self._tilings, run.width)
                continue
            if run.width not in lines:
                lines[run.width] = _granules(run.width * size, digits, LINE_BYTES, run.width * size)
            again = 1 if self._is_staged(stream) else passes
            usage.instructions += again * (moves + self._times(variation) * (1 + 2 * is_ragged)) + passes - again
            usage.turns += passes * moves * usage.warps * max(lines[run.width], run.width * size / 4)
            if is_load and self._schedule.rings_rows:
                usage.instructions += 2 * moves
                usage.turns += 2 * moves * usage.warps * max(1, run.width * size / 4)
            if not is_load:  # each request goes to L2 as it is
                sharing = prod(t.threads for t, v in zip(self._tilings, variation, strict=True) if not v)
                requests = moves * max(1, usage.warps / sharing)
                usage.sectors += requests * _granules(run.width * size, digits, SECTOR_BYTES, run.width * size)
                usage.stored_lines += requests * lines[run.width]

    def _copies(self, patch: Patch) -> None:
        usage, pieces = self.usage, patch.stretches * patch.pieces
        times = self._rows if serve_all_passes(self._nest, self._schedule) else prod(self._steps)
        edges = 2 * patch.piece * patch.stretches * (patch.is_stored and has_edges(patch, self._tilings))
        for jobs, instructions in ((pieces, _PIECE_INSTRUCTIONS), (edges, _EDGE_INSTRUCTIONS)):
            usage.instructions += times * -(-jobs // self._schedule.threads) * (instructions + 4 * len(patch.across))
        usage.turns += times * (pieces * 2 * VECTOR_BYTES / LINE_BYTES + edges / patch.piece)
        usage.barriers += times
        if len(patch.accesses[0].operands) > 1 and not patch.is_stored:  # each piece waits for its index
            usage.trips += times * -(-pieces // self._schedule.threads)
        usage.sectors += times * edges / patch.piece
        usage.stored_lines += times * edges / patch.piece

    def _occupy(self, shared: int) -> None:
        usage, schedule, target = self.usage, self._schedule, self._target
        allowed = min(255, REGISTER_FILE // (schedule.threads * max(1, schedule.occupancy)))
        needed = usage.registers / _REGISTER_ERROR if schedule.occupancy else usage.registers * _REGISTER_ERROR
        usage.turns += _SPILL_TURNS * max(0.0, needed - allowed) * usage.warps * prod(self._steps)
        registers = min(allowed, max(32, 8 * ceil(usage.registers / 8)))
        usage.resident = min(
            _BLOCKS_PER_SM,
            target.threads_per_sm // schedule.threads,
            REGISTER_FILE // (registers * schedule.threads),
            (target.shared_bytes + RESERVED_SHARED_BYTES) // (shared + RESERVED_SHARED_BYTES),
        )

    def _memory(self, streams: Sequence[Stream], patched: Mapping[Access, Patch]) -> None:
        """Count what comes through L2 and from DRAM. L1 serves one step of a block, and L2 many blocks in a row."""
        usage, steps, target = self.usage, prod(self._steps), self._target
        own = [side * count for side, count in zip(self._sides, self._steps, strict=True)]
        together = max(1, min(usage.blocks, usage.resident * target.sm_count))
        block_bytes = sum(self._touched(stream, own, SECTOR_BYTES) for stream in streams) * SECTOR_BYTES
        missed = max(0.0, 1 - target.rates.l2_share * target.l2_bytes / (together * block_bytes))
        wave, left = list(own), float(together)
        for place in reversed(range(len(wave))):
            wave[place] = int(wave[place] * min(left, self._blocks[place]))
            left = max(1.0, left / self._blocks[place])
        waves = prod(max(1, length / side) for length, side in zip(self._lengths, wave, strict=True))
        trips, from_dram = 0.0, defaultdict[tuple[type, Buffer], list[float]](list)
        for stream in streams:
            is_direct = stream.leader not in patched
            is_whole = not is_direct and self._walks_again and not self._schedule.stashes
            if self._is_large(stream):
                usage.unused_bytes += self._unused(stream, own, _BURST_BYTES)
                usage.unstored_bytes += isinstance(stream.leader, Store) * self._unused(stream, own, SECTOR_BYTES)
            again = stream.passes if self._walks_again and not is_whole and not self._is_staged(stream) else 1
            size = self._touched(stream, wave, _BURST_BYTES) * _BURST_BYTES * waves * again**missed
            from_dram[type(stream.leader), stream.leader.buffer].append(size)
            box, times = (own, 1) if is_whole or not stream.strides else (self._sides, steps * again)
            if isinstance(stream.leader, Store) and is_direct:
                continue
            times = times if self._is_large(stream) else 1  # the small operands stay in L1
            lines = times * self._touched(stream, box, LINE_BYTES)
            usage.sectors += times * self._touched(stream, box, SECTOR_BYTES)
            if isinstance(stream.leader, Store):
                usage.stored_lines += lines
                continue
            usage.lines += lines
            is_wide = min(run.width for run in stream.runs) * stream.leader.dtype.itemsize >= ASYNC_BYTES
            trips = max(trips, stream.round * (1 if self._is_staged(stream) and is_wide else times))
        for (_, buffer), sizes in from_dram.items():  # streams that walk the same buffer find each other's data in L2
            whole = self._facts.hint(buffer.span) * buffer.dtype.itemsize
            least = min(sum(sizes), whole)
            usage.dram_bytes += (
                least if whole < target.l2_bytes // _STAYS_IN_L2 else max(*sizes, least)
            ) / usage.blocks
        usage.trips += trips / (1 + self._schedule.stages) if self._schedule.prefetch else trips

    def _unused(self, stream: Stream, box: Sequence[int], granule: int) -> float:
        """The bytes of the granules that a stream touches within a box, less its own. Windows count a word twice."""
        whole, used = (self._touched(stream, box, size) * size for size in (granule, _WORD_BYTES))
        return max(0.0, whole - used)

    def _touched(self, stream: Stream, box: Sequence[int], granule: int) -> float:
        """How many granules of memory a stream touches within a box of the domain."""
        key = stream.leader, granule, frozenset(zip((tiling.axes for tiling in self._tilings), box, strict=True))
        if key not in self._footprints:
            size, (distance, count) = stream.leader.dtype.itemsize, stream.repeats
            digits = self._digits(stream, [(side, 1) for side in box])
            digits += [(distance * size, count, True)] if count > 1 else []
            self._footprints[key] = _granules(stream.span * size, digits, granule, size)
        return self._footprints[key]

    def _digits(self, stream: Stream, positions: Sequence[tuple[int, int]]) -> list[tuple[float, float, bool]]:
        """For so many positions so far apart along each tiling: each axis's stride and count, and if that is all."""
        digits = []
        size = stream.leader.dtype.itemsize
        for tiling, (wanted, spacing) in zip(self._tilings, positions, strict=True):
            reach: float = wanted * spacing
            for axis in reversed(tiling.axes):
                length = self._extents[axis]
                if stride := stream.strides.get(axis):
                    step = min(spacing, length)
                    digits.append((stride * step * size, max(1, min(reach, length) / step), reach >= length))
                reach, spacing = reach / length, max(1, spacing // length)
        return digits


def _granules(length: float, digits: Sequence[tuple[float, float, bool]], granule: int, aligned: int) -> float:
    """How many granules, on average, hold `length` bytes at each point of a grid. Its starts are `aligned` at least."""
    separate, alignment = 1.0, granule
    for stride, count, is_whole in sorted(digits):
        if count > 1 and stride < length + granule / 2:
            length += stride * (count - 1)
            alignment = alignment if is_whole else gcd(alignment, int(stride * count))
        else:
            separate, alignment = separate * count, gcd(alignment, int(stride))
    return separate * max(1, (length + granule - max(aligned, alignment)) / granule)
