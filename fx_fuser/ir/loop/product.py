"""A large matmul as a source of values: its operands as strided matrices, and a result that is never in memory.

TMA and `wgmma` take whole panels of matrices, so the sum along k is not spelled out in scalars. A part loads the
result as it would any tensor's elements, and each of its tiles is multiplied just before.
"""

from dataclasses import dataclass

from fx_fuser.ir.index import Index
from fx_fuser.ir.loop.scalars import Buffer


@dataclass(frozen=True, slots=True)
class Matrices:
    """An operand: `count` matrices, each of `lines` of `elements` that are neighbours in memory.

    A line runs along k, unless the operand `is_mn_major`. Both operands of `x @ w.T` have it along k.
    """

    buffer: Buffer
    offset: Index
    count: Index  # 1 if the whole batch shares one matrix
    lines: Index
    elements: Index
    matrix_stride: Index
    line_stride: Index
    is_mn_major: bool

    def __str__(self) -> str:
        shape, strides = [self.count, self.lines, self.elements], [self.matrix_stride, self.line_stride, 1]
        return f"{self.buffer}{shape} at {self.offset}, strides={strides}, {'MN' if self.is_mn_major else 'K'}-major"


@dataclass(frozen=True, slots=True)
class Product:
    """`result = left @ right + bias`, rounded once. The result is a contiguous [batch, rows, columns]."""

    result: Buffer
    left: Matrices
    right: Matrices
    bias: tuple[Buffer, Index] | None  # a vector along the columns, and its offset
    batch: Index
    rows: Index
    columns: Index
    depth: Index

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return self.left.buffer, self.right.buffer, *(self.bias or ())[:1]

    def coordinates(self, index: Index) -> tuple[Index, Index, Index]:
        """The matrix, the row and the column of an element of the result."""
        row = index // self.columns
        matrix, row = (0, row) if self.batch == 1 else (row // self.rows, row % self.rows)
        return matrix, row, index % self.columns

    def __str__(self) -> str:
        bias = [f"  + {self.bias[0]} at {self.bias[1]}"] if self.bias else []
        head = f"{self.result}{[self.batch, self.rows, self.columns]}, tile by tile:"
        return "\n".join([head, f"  {self.left}", f"  @ {self.right}", *bias])
