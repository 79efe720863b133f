"""What the compiler knows about a GPU."""

from dataclasses import dataclass

WARP = 32
LINE_BYTES = 128  # of the caches, and of shared memory's banks side by side
VECTOR_BYTES = 16  # the widest access that one thread can make
FIRST_WITH_CLUSTERS = 90
FIRST_WITH_VECTOR_ATOMICS = 90


@dataclass(frozen=True, slots=True)
class Target:
    """The defaults describe an H100 or H200."""

    arch: int = 90
    sm_count: int = 132
    threads_per_sm: int = 2048
    shared_bytes: int = 227 * 1024  # the most that one block can ask for
    l2_bytes: int = 50 << 20
    max_cluster: int = 8  # how many blocks can read each other's shared memory; a power of two

    def __post_init__(self) -> None:
        if self.arch < FIRST_WITH_CLUSTERS:
            object.__setattr__(self, "max_cluster", 1)

    @property
    def resident_threads(self) -> int:
        return self.sm_count * self.threads_per_sm
