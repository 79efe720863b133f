"""What the compiler knows about a GPU."""

from dataclasses import dataclass

WARP = 32
LINE_BYTES = 128  # of the caches, and of shared memory's banks side by side
SECTOR_BYTES = 32  # the least that moves between L2 and an SM
REGISTER_FILE = 1 << 16  # 32-bit registers on an SM
VECTOR_BYTES = 16  # the widest access that one thread can make
ASYNC_BYTES = 4  # the least that `cp.async` copies
RESERVED_SHARED_BYTES = 1 << 10  # of an SM's shared memory, which CUDA keeps for each block
FIRST_WITH_CLUSTERS = 90
FIRST_WITH_VECTOR_ATOMICS = 90
HOPPER = 90  # the one architecture with `wgmma`
PANEL = 64  # the 16-bit elements in a line. `wgmma` takes its operands in panels of so many lines.


@dataclass(frozen=True, slots=True)
class Rates:
    """The constants of schedule/cost.py, for an H200. Times are in microseconds.

    The first group is measured or reasoned singly. The second is fitted together, to timed schedules, so that the
    least estimate picks the quickest of them. docs/performance.md says how well it does.
    """

    dram_bytes: float = 4.5e6  # in a microsecond: between a large copy's 4.28e6 and a read's 4.62e6
    cycles: float = 1755  # of an SM, in a microsecond
    launch: float = 3.1  # the span of an empty kernel
    l2_share: float = 0.4  # of L2, that one stream can count on: each of its halves keeps its own copy
    cluster_share: float = 0.88  # of the SMs, that large clusters can use: a cluster lies within one GPC

    block_start: float = 0.0006  # for each block, where starting them is what limits a kernel
    next_launch: float = 2.1  # what a second kernel adds
    fetched_twice: float = 0.15  # of the DRAM bursts that neighbouring blocks share
    fetched_twice_in_loops: float = 0.67
    sector: float = 0.24  # an SM's cycles for a sector to or from L2
    line: float = 1  # and for each line that a load touches
    stored_line: float = 3  # or that a store does
    turn: float = 0.5  # cycles for a turn of the load/store unit
    exposed_turns: float = 1.1  # of those cycles, that a block also waits for
    peer_read: float = 11  # and for a warp's read from another block's shared memory
    issue: float = 0.18  # cycles for a warp's instruction, on a busy SM
    dependent_issue: float = 2  # and from one of a warp's instructions to its next
    trip: float = 0.38  # to global memory and back
    step: float = 0.05  # of a loop, besides its trips
    late_load: float = 0.019  # what each adds to a step
    block_life: float = 0.05  # of a block that does nothing
    barrier: float = 0.04
    cluster_barrier: float = 2.3
    tail: float = 0.85  # of a block's life, that the GPU takes to fill and to drain
    overlap: float = 3.4  # the norm in which the resources' times add up: 1 would be their sum


@dataclass(frozen=True, slots=True)
class Target:
    """The defaults describe an H100 or H200."""

    arch: int = 90
    sm_count: int = 132
    threads_per_sm: int = 2048
    shared_bytes: int = 227 * 1024  # the most that one block can ask for
    l2_bytes: int = 50 << 20
    max_cluster: int = 8  # how many blocks can read each other's shared memory; a power of two
    rates: Rates = Rates()

    def __post_init__(self) -> None:
        if self.arch < FIRST_WITH_CLUSTERS:
            object.__setattr__(self, "max_cluster", 1)

    @property
    def resident_threads(self) -> int:
        return self.sm_count * self.threads_per_sm
