"""What the compiler knows about a GPU."""

from dataclasses import dataclass

WARP = 32
LINE_BYTES = 128  # of the caches, and of shared memory's banks side by side
SECTOR_BYTES = 32  # the least that moves between L2 and an SM
REGISTER_FILE = 1 << 16  # 32-bit registers on an SM
VECTOR_BYTES = 16  # the widest access that one thread can make
FIRST_WITH_CLUSTERS = 90
FIRST_WITH_VECTOR_ATOMICS = 90
HOPPER = 90  # the one architecture with `wgmma`
PANEL = 64  # the 16-bit elements in a line. `wgmma` takes its operands in panels of so many lines.


@dataclass(frozen=True, slots=True)
class Rates:
    """The constants of schedule/cost.py. Times are in microseconds."""

    dram_bytes: float = 4.28e6  # in a microsecond: a large copy
    cycles: float = 1755  # in a microsecond
    launch: float = 3.1  # the span of an empty kernel
    block_start: float = 0.0008
    l2_share: float = 0.4
    sector: float = 0.7
    line: float = 0.5
    stored_line: float = 1
    turn: float = 1.2
    issue: float = 0.28
    dependent_issue: float = 3
    trip: float = 0.7
    block_life: float = 0.4
    barrier: float = 0.05
    cluster_barrier: float = 0.3
    overlap: float = 3.5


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
