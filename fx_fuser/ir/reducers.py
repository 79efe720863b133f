"""The ways to reduce. Each is a struct in device/reduce.cuh: an initial state, a combine step and its results."""

from dataclasses import dataclass
from typing import Any

import torch

from fx_fuser.ir.ops import Kind


@dataclass(frozen=True, slots=True)
class Reducer:
    """A way to fold many elements into a state, of which a program reads the `results`.

    States can be merged, so threads and blocks can each take a share of the elements.
    """

    name: str
    struct: str
    accepts: Kind
    state: tuple[str, ...] = ("value",)  # the struct's members
    results: tuple[str, ...] = ("value",)  # the members that a program may read
    combine: str | None = None  # the elementwise op that it repeats, if that is all it does
    finds_position: bool = False  # each element comes with its row-major position among the reduced axes
    batches: bool = False  # it takes a thread's neighbouring elements at once, which is less work than one by one
    multiplies: bool = False  # each term is two factors

    @property
    def arity(self) -> int:
        """How many values make one term."""
        return 1 + self.finds_position + self.multiplies

    def member_dtype(self, member: str, element: torch.dtype) -> torch.dtype:
        return torch.int64 if member == "position" else element

    def __reduce__(self) -> str:
        return self.name.upper()  # each exists once, under this name

    def __repr__(self) -> str:
        return self.name


_BEST = ("value", "position")

SUM = Reducer("sum", "Sum", Kind.ANY, combine="add")
DOT = Reducer("dot", "Dot", Kind.FLOAT, multiplies=True)  # the sum of a matmul, which only the plan makes
PROD = Reducer("prod", "Product", Kind.ANY, combine="mul")
MAX = Reducer("max", "Max", Kind.ANY, combine="maximum")  # NaN wins; over bool this is `any`
MIN = Reducer("min", "Min", Kind.ANY, combine="minimum")  # NaN wins; over bool this is `all`
ARGMAX = Reducer("argmax", "ArgMax", Kind.ANY, _BEST, _BEST, finds_position=True, batches=True)  # NaN, then the first
ARGMIN = Reducer("argmin", "ArgMin", Kind.ANY, _BEST, _BEST, finds_position=True, batches=True)
# `m2` is the sum of squared distances from the mean.
WELFORD = Reducer("welford", "Welford", Kind.FLOAT, ("count", "mean", "m2"), ("mean", "m2"), batches=True)
# `sum` is the sum of exp(x - max). Schedulers derive it from a max and a sum that they cannot afford apart.
SOFTMAX = Reducer("softmax", "OnlineSoftmax", Kind.FLOAT, ("max", "sum"), ("max", "sum"), batches=True)

MAX_SORTED = 4096  # the longest row that a block of any GPU can hold in order
MAX_SELECTED = 64  # how many elements can be kept of a longer one


@dataclass(frozen=True, repr=False)
class Order(Reducer):
    """A sort as a way to reduce: its state is the first `count` elements in order, each with its position.

    NaN is greater than every number, and the earlier position wins a tie. `Sorter` in device/sort.cuh does the work.
    """

    count: int = 1
    descending: bool = False

    def __reduce__(self) -> Any:
        return order, (self.count, self.descending)


def order(count: int, descending: bool) -> Order:
    name = "largest" if descending else "smallest"
    return Order(name, "Sorter", Kind.ANY, _BEST, _BEST, finds_position=True, count=count, descending=descending)
