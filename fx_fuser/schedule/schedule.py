"""A schedule: how a part's domain is laid over the hardware. Schedulers pick these values and nothing else."""

from dataclasses import dataclass
from math import prod

from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Index, Symbol
from fx_fuser.ir.loop.part import extent


@dataclass(frozen=True, slots=True)
class Tiling:
    """Axes merged into one, outermost first, and split again. An element's position along the merged axis is

    (((step * blocks + block) * unroll + u) * threads + thread) * vector + lane
    """

    axes: tuple[Symbol, ...]
    vector: int = 1
    threads: int = 1
    unroll: int = 1
    blocks: int | None = None  # None: as many as it takes
    steps: int | None = 1  # None: as many as it takes
    # Vectors start where this address is aligned, and the elements before and after them are taken singly.
    peel: Index | None = None

    @property
    def extent(self) -> Index:
        return extent(self.axes)

    @property
    def vectors(self) -> Index:
        return self.extent // self.vector

    @property
    def tile(self) -> int:
        """How many vectors a block takes in one step."""
        return self.threads * self.unroll

    @property
    def block_count(self) -> Index:
        return self.blocks or ix.ceil_div(self.vectors, self.tile)

    @property
    def loops(self) -> bool:
        return self.steps != 1

    def within(self, axes: frozenset[Symbol]) -> bool:
        return bool(self.axes) and axes.issuperset(self.axes)

    def __str__(self) -> str:
        pieces = (
            (self.steps or "all", "steps"),
            (self.block_count, "blocks"),
            (self.unroll, "unrolled"),
            (self.threads, "threads"),
            (self.vector, "lanes"),
        )
        split = " x ".join(f"{count} {unit}" for count, unit in pieces if count != 1) or "1 thread"
        return f"{[axis.stop for axis in self.axes]} as {split}" + (", edges peeled" if self.peel is not None else "")


@dataclass(frozen=True, slots=True)
class Schedule:
    """A reduced axis that is spread over blocks is finished within a `cluster`, or else by a second launch.

    Between the passes of a normalization a row stays in registers if its tiling has one step. Otherwise it is
    `staged` in shared memory, or read again.
    """

    scheduler: str
    tilings: tuple[Tiling, ...]  # neighbouring threads differ in the last
    cluster: bool = False
    staged: bool = False
    recompute: bool = False  # keep only the packed inputs between passes, and not what was computed from them
    prefetch: bool = False  # load a block's next rows into registers while it works on these
    backwards: bool = False  # start at the end, where the kernel before left data in L2
    occupancy: int = 0  # blocks per multiprocessor that the register count must allow

    @property
    def threads(self) -> int:
        return prod(tiling.threads for tiling in self.tilings)

    @property
    def blocks(self) -> Index:
        return ix.product(tiling.block_count for tiling in self.tilings)

    @property
    def names(self) -> tuple[str, ...]:
        """What the generated code calls each tiling."""
        count = len(self.tilings)
        usual = {1: ("item",), 2: ("row", "col"), 3: ("batch", "row", "col")}
        return usual.get(count) or tuple(f"dim{place}" for place in range(count))

    def __str__(self) -> str:
        flags = [name for name in ("cluster", "staged", "recompute", "prefetch", "backwards") if getattr(self, name)]
        lines = [f"  {name}: {tiling}" for name, tiling in zip(self.names, self.tilings, strict=True)]
        return "\n".join([", ".join([self.scheduler, *flags]), *lines])


def power_of_two_at_least(x: int) -> int:
    return 1 << max(0, x - 1).bit_length()


def power_of_two_at_most(x: int) -> int:
    return 1 << (max(1, x).bit_length() - 1)


def strip_width(vectors: int, widest: int) -> int:
    """How many threads stand side by side: fewer, down to a cache line's worth, if that leaves fewer idle."""
    across = min(widest, power_of_two_at_least(vectors))
    while across > 8 and -vectors % across > vectors // 8:
        across //= 2
    return across
