"""The elementwise ops. One row says everything about an op.

An op takes operands of one compute type: bool, an integer, float32 or float64. The narrow floats are storage
formats, reached only through `Cast`, so every rounding is written out in the IR.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Flag, auto

import torch


class Kind(Flag):
    BOOL = auto()
    INT = auto()
    FLOAT = auto()
    NUMBER = INT | FLOAT
    BITS = BOOL | INT
    ANY = BOOL | INT | FLOAT

    @staticmethod
    def of(dtype: torch.dtype) -> "Kind":
        return Kind.BOOL if dtype == torch.bool else Kind.FLOAT if dtype.is_floating_point else Kind.INT


@dataclass(frozen=True, slots=True, eq=False)
class Op:
    name: str
    arity: int
    accepts: Kind
    cuda: str  # an expression; its operands {0}, {1}... are names or literals, and its value is cast to the result type
    reference: Callable[..., torch.Tensor]  # what the evaluator runs
    cost: int = 1  # instructions, roughly, in float32
    result: torch.dtype | None = None  # where that is not the operands' type

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Callable[[str], "Op"], tuple[str]]:
        return op_named, (self.name,)


_ROWS = (
    Op("add", 2, Kind.ANY, "{0} + {1}", torch.add),
    Op("sub", 2, Kind.NUMBER, "{0} - {1}", torch.sub),
    Op("mul", 2, Kind.ANY, "{0} * {1}", torch.mul),
    Op("div", 2, Kind.FLOAT, "{0} / {1}", torch.div, cost=8),
    Op("eq", 2, Kind.ANY, "{0} == {1}", torch.eq, result=torch.bool),
    Op("lt", 2, Kind.ANY, "{0} < {1}", torch.lt, result=torch.bool),
    Op("le", 2, Kind.ANY, "{0} <= {1}", torch.le, result=torch.bool),
    Op("bitwise_and", 2, Kind.BITS, "{0} & {1}", torch.bitwise_and),
    Op("fast_exp", 1, Kind.FLOAT, "fast_exp({0})", torch.exp, cost=2),
)

OPS = {op.name: op for op in _ROWS}


def op_named(name: str) -> Op:
    return OPS[name]
