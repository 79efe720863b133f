"""A schedule: how a part's domain is laid over the hardware. Schedulers pick these values and nothing else."""

from dataclasses import dataclass
from enum import Enum
from math import gcd, prod

from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Index, Symbol
from fx_fuser.ir.loop.nest import Nest, Refusal, nest_of
from fx_fuser.ir.loop.part import Part, extent
from fx_fuser.ir.loop.scalars import Buffer
from fx_fuser.target import PANEL, WARP

STRIP_ROWS = 16  # what one warp holds of a `wgmma`'s 64
BAND = 8


@dataclass(frozen=True, slots=True)
class Tiling:
    """Axes merged into one, outermost first, and split again into digits. A position along the merged axis is

        ((((step * blocks + block) * warps + warp) * unroll + u) * threads + thread) * vector + element

    With 4 unrolled x 128 threads x 8 elements, thread 1 takes positions 8 to 15, 1032 to 1039, and so on.

    `warps` is for a tensor core's fragment, in which `threads` counts only lanes. The accumulator of a `wgmma` has
    its rows as 4 warps x 2 unrolled x 8 threads, and its columns as N/8 unrolled x 4 threads x 2 elements.
    """

    axes: tuple[Symbol, ...]
    vector: int = 1
    threads: int = 1
    unroll: int = 1
    blocks: int | None = None  # None: as many as it takes
    steps: int | None = 1  # None: as many as it takes
    # Vectors start where this address is aligned, and the elements before and after them are taken singly.
    peel: Index | None = None
    warps: int = 1

    @property
    def extent(self) -> Index:
        return extent(self.axes)

    @property
    def vectors(self) -> Index:
        return self.extent // self.vector

    @property
    def tile(self) -> int:
        """How many vectors a block takes in one step."""
        return self.warps * self.unroll * self.threads

    @property
    def block_count(self) -> Index:
        return self.blocks or ix.ceil_div(self.vectors, self.tile)

    @property
    def loops(self) -> bool:
        return self.steps != 1

    def within(self, axes: frozenset[Symbol]) -> bool:
        """Whether it has axes, and only some of these."""
        return bool(self.axes) and axes.issuperset(self.axes)

    def __str__(self) -> str:
        pieces = (
            (self.steps or "all", "steps"),
            (self.block_count, "blocks"),
            (self.warps, "warps"),
            (self.unroll, "unrolled"),
            (self.threads, "threads"),
            (self.vector, "elements"),
        )
        split = " x ".join(f"{count} {unit}" for count, unit in pieces if count != 1) or "1 thread"
        return f"{[axis.stop for axis in self.axes]} as {split}" + (", edges peeled" if self.peel is not None else "")


class Residence(Enum):
    """Where an operand waits between global memory and its use."""

    REGISTERS = "registers"  # loaded where it is first needed; a row that takes several steps is loaded in each pass
    STAGED = "staged"  # a row that takes several steps waits in shared memory for all its passes
    NEXT_ROW = "a row ahead"  # loaded into registers while the row before is worked on
    NEXT_ROWS = "rows ahead"  # copied to shared memory, `Schedule.stages` rows ahead
    NEXT_STEP = "a step ahead"  # loaded into registers, one step ahead along the row
    NEXT_STRIP = "a strip ahead"  # likewise, while a tile is multiplied or the strip before is finished
    RING = "in a ring"  # copied to shared memory, `Schedule.stages` steps ahead along the row
    PATCH = "in a patch"  # the block moves it through shared memory in the tensor's own order: see patches.py


class Algorithm(Enum):
    """Which form a compound reduction takes. `rewrites.py` has both."""

    FEWEST_PASSES = "fewest passes"  # Welford's variance and the online softmax, for rows that are costly to walk
    LEAST_ARITHMETIC = "least arithmetic"  # plain sums and maxima, for rows that are in registers


class Feed(Enum):
    """What brings a large matmul's operands to shared memory. That decides a tile's rows and a block's threads."""

    TMA = "fed by TMA"
    THREADS = "fed by its threads"

    @property
    def slabs(self) -> int:
        """How many panels of the left operand a tile has."""
        return 2 if self is Feed.TMA else 1

    @property
    def rows(self) -> int:
        return self.slabs * PANEL

    @property
    def threads(self) -> int:
        return 384 if self is Feed.TMA else 128


@dataclass(frozen=True, slots=True)
class Schedule:
    """A tiling for each group of a part's axes, and the choices that belong to the kernel as a whole.

    A reduced axis that is spread over blocks is finished within a `cluster`, or else by a second launch.
    """

    scheduler: str  # a label for people, which changes nothing
    tilings: tuple[Tiling, ...]  # neighbouring threads differ in the last
    cluster: bool = False
    staged: bool = False  # every operand that can be is `Residence.STAGED`
    recompute: bool = False  # keep only the packed inputs between passes, and not what was computed from them
    stashes: bool = False  # a row that takes several steps is read once, and what its passes share waits on chip
    prefetch: bool = False  # operands are loaded a row ahead, or a step along a long one, or with a feed asked of L2
    backwards: bool = False  # start at the end, where the kernel before left data in L2
    banded: bool = False  # neighbouring blocks differ in the first tiling, so one band of columns is walked at a time
    occupancy: int = 0  # blocks per SM that the register count must allow
    algorithm: Algorithm = Algorithm.FEWEST_PASSES
    residences: tuple[tuple[Buffer, Residence], ...] = ()  # for single operands, before `staged` and `prefetch`
    stages: int = 1  # of a ring. With several, `prefetch` asks for `Residence.NEXT_ROWS`.
    persistent_blocks: int | None = None  # launch only so many, each of which walks over several tiles
    filler: bool = False  # its blocks are brief, so in a shared launch they go last and fill the gaps
    interleaved: bool = False  # its blocks take turns with those of other such parts, whose stores lie between its own
    tensor_cores: bool = False  # a matmul's sums are taken by `mma.sync`: see fragments.py
    feed: Feed | None = None  # for a part with products. The tilings then describe one warp's strip: see panels.py
    band: int = BAND  # with a feed, the rows of tiles that take each column together, and so read its operand once
    prologues: tuple["Schedule", ...] = ()  # one for each part of the prologue
    labels: tuple[str, ...] = ()  # names for the tilings, where the usual ones would mislead

    @property
    def threads(self) -> int:
        return prod(tiling.warps * tiling.threads for tiling in self.tilings)

    @property
    def launched_threads(self) -> int:
        return self.feed.threads if self.feed else self.threads

    @property
    def tiles(self) -> Index:
        """How many blocks the tilings have together, or with a feed, how many tiles their strips make."""
        counts = [tiling.block_count for tiling in self.tilings]
        if self.feed:
            counts[-2] = ix.ceil_div(self.tilings[-2].extent, self.feed.rows)
        return ix.product(counts)

    @property
    def blocks(self) -> Index:
        """How many blocks are launched."""
        return ix.minimum(self.tiles, self.persistent_blocks) if self.persistent_blocks else self.tiles

    @property
    def rings_rows(self) -> bool:
        """Whether the rows that are loaded ahead wait in a ring, and not in registers."""
        return self.prefetch and self.stages > 1

    @property
    def has_patches(self) -> bool:
        return any(residence is Residence.PATCH for _, residence in self.residences)

    @property
    def names(self) -> tuple[str, ...]:
        """What the generated code calls each tiling."""
        count = len(self.tilings)
        usual = {1: ("item",), 2: ("row", "col"), 3: ("batch", "row", "col")}
        return (
            self.labels
            if len(self.labels) == count
            else usual.get(count) or tuple(f"dim{place}" for place in range(count))
        )

    def __str__(self) -> str:
        named = ("cluster", "staged", "stashes", "recompute", "prefetch", "backwards", "banded", "interleaved")
        flags = [name for name in named if getattr(self, name)]
        flags += ["tensor cores"] * self.tensor_cores + ([self.feed.value] if self.feed else [])
        flags += [f"{self.persistent_blocks} persistent blocks"] if self.persistent_blocks else []
        patched = sum(residence is Residence.PATCH for _, residence in self.residences)
        flags += [f"{patched} in patches"] if patched else []
        has_ring = Residence.RING in dict(self.residences).values() or self.feed is Feed.TMA or self.rings_rows
        flags += [f"a ring of {self.stages} steps"] * has_ring
        flags += [f"bands of {self.band} tiles"] * (self.band != BAND)
        lines = [f"  {name}: {tiling}" for name, tiling in zip(self.names, self.tilings, strict=True)]
        return "\n".join([", ".join([self.scheduler, *flags]), *lines])


def nest_under(part: Part, schedule: Schedule) -> Nest | Refusal:
    """The part's nest, with its rows along the schedule's last tiling."""
    return nest_of(part, next(reversed(schedule.tilings[-1].axes), None))


def power_of_two_at_least(x: int) -> int:
    return 1 << max(0, x - 1).bit_length()


def power_of_two_at_most(x: int) -> int:
    return 1 << (max(1, x).bit_length() - 1)


def team_width(vectors: int, widest: int) -> int:
    """How many threads stand side by side: fewer, down to a cache line's worth, if that leaves fewer idle."""
    across = min(widest, power_of_two_at_least(vectors))
    while across > 8 and -vectors % across > vectors // 8:
        across //= 2
    return across


def whole_rows(vectors: int, threads: int) -> tuple[int, int] | None:
    """The threads down and across of a block of about `threads` that takes short rows whole, with none idle.

    A row of 18 vectors gives 16 x 18. It is None where a power of two does as well, or the block would be too large.
    """
    across, least = team_width(vectors, WARP), WARP // gcd(WARP, vectors)
    if -vectors % across <= vectors // 8 or vectors * least > 2 * threads:
        return None
    return max(1, round(threads / (vectors * least))) * least, vectors
