"""Teams: the threads that share one reduction or scan, and where they stand in a block."""

from dataclasses import dataclass
from math import gcd, prod

from fx_fuser.ir.index import Symbol
from fx_fuser.schedule.schedule import Schedule
from fx_fuser.target import WARP

_WORTH_A_BARRIER = 16  # reads of shared memory by each thread


@dataclass(frozen=True, slots=True)
class TeamShape:
    """`size` threads, `stride` apart in a block of `threads`, in each of the `blocks` of a cluster.

    In a block of 8 rows by 32 columns, a row's team has size 32 and stride 1, and a column's has size 8 and stride 32.
    `Team` in reduce.cuh takes these four numbers.
    """

    size: int
    stride: int
    threads: int
    blocks: int

    @property
    def lanes(self) -> int:
        """How many members lie in one warp, where shuffles reach them."""
        return gcd(self.size, WARP // self.stride) if WARP % self.stride == 0 else 1

    @property
    def slots(self) -> int:
        """How many states the block's teams put in shared memory to meet, or 0 if shuffles reach every member."""
        return self.threads // self.lanes if self.size > self.lanes or self.blocks > 1 else 0

    @property
    def reads(self) -> int:
        """The loads and shuffles by which a member collects one state from the slots."""
        warps = self.size // self.lanes
        return -(-warps // self.lanes) + self.lanes.bit_length() - 1 if self.lanes > 1 and warps > 8 else warps

    def totals(self, held: int) -> int:
        """How many totals a block makes if it adds up: one for each of its teams' held states."""
        return held * self.threads // self.size

    def adds_up(self, held: int) -> bool:
        """Whether the block reads each slot once and publishes the totals. That takes a second barrier."""
        return self.blocks > 1 or (self.slots > 0 and held > 1 and held * (self.reads - 2) >= _WORTH_A_BARRIER)


def team_shape(schedule: Schedule, over: frozenset[Symbol]) -> TeamShape:
    """The team of the threads that differ only along the axes `over`."""
    digits = thread_digits(schedule, over)
    last = max((place for place, (_, is_member) in enumerate(digits) if is_member), default=len(digits))
    size = prod(count for count, is_member in digits if is_member)
    blocks = prod(tiling.blocks or 1 for tiling in schedule.tilings if tiling.within(over)) if schedule.cluster else 1
    return TeamShape(size, prod(count for count, _ in digits[last + 1 :]), schedule.threads, blocks)


def thread_digits(schedule: Schedule, over: frozenset[Symbol]) -> list[tuple[int, bool]]:
    """The digits of a thread's number, highest first: each one's range, and whether it runs along `over`."""
    warps = [(tiling.warps, tiling.within(over)) for tiling in schedule.tilings]
    # A tensor core has already summed over the lanes.
    threads = [(tiling.threads, tiling.within(over) and not schedule.tensor_cores) for tiling in schedule.tilings]
    return [digit for digit in warps + threads if digit[0] > 1]
