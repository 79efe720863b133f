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

    dram_bytes: float = 4.4e6  # in a microsecond: a large copy
    cycles: float = 1755  # in a microsecond
    launch: float = 3.1  # the span of an empty kernel
    block_start: float = 0.00075
    l2_share: float = 0.4
    sector: float = 0.56
    line: float = 0.85
    stored_line: float = 2.6
    turn: float = 0.85
    issue: float = 0.27
    dependent_issue: float = 5
    trip: float = 0.4
    block_life: float = 0.2
    barrier: float = 0.034
    cluster_barrier: float = 0.7
    memory_phase: float = 0.6
    cluster_share: float = 0.88
    overlap: float = 5.5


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
