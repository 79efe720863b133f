"""An `Executable`: one compiled variant of a segment, as plain data.

It is all that the compiler hands to the runtime, and holds only numbers, text, dtypes and kernels, so it can be
printed, compared and saved.
"""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch

from fx_fuser.codegen.kernel import Kernel

Formula: TypeAlias = int | str  # a number, or Python arithmetic on the sizes that the guards name: "4 * s0 + 1"
Formulas: TypeAlias = tuple[Formula, ...]


@dataclass(frozen=True, slots=True)
class SizeGuard:
    """A size that a call reads off its arguments. It must equal `value`, or with no value be a multiple of `factor`.

    With factor 8, an argument of 4096 columns gives `name` the value 512, and one of 4100 does not fit.
    """

    name: str
    argument: int
    kind: Literal["value", "size", "stride"]  # the argument itself, or its size or stride along `axis`
    axis: int
    value: int | None
    factor: int = 1


@dataclass(frozen=True, slots=True)
class TensorGuard:
    """What the kernels take a tensor argument to be."""

    argument: int
    dtype: torch.dtype
    shape: Formulas
    strides: Formulas
    aligned: bool  # to 16 bytes
    written: bool


@dataclass(frozen=True, slots=True)
class Guards:
    """The calls that an executable serves."""

    arguments: int
    sizes: tuple[SizeGuard, ...]
    tensors: tuple[TensorGuard, ...]
    conditions: Formulas  # each must be at least zero
    # A variant for misaligned tensors is slower, so it leaves aligned calls to another. It asks for one misaligned
    # tensor, or for all of them where a call's bits must not depend on the calls before.
    misalignment: Literal["any", "all"] = "any"


@dataclass(frozen=True, slots=True)
class Address:
    """Where a tensor starts: argument "in0", result "out1" or temporary "tmp2"."""

    tensor: str


@dataclass(frozen=True, slots=True)
class HostScalar:
    """An argument that a kernel takes by value."""

    argument: int
    type: Literal["bool", "int", "float"]


@dataclass(frozen=True, slots=True)
class Size:
    """A size that a kernel takes as an integer."""

    value: Formula


@dataclass(frozen=True, slots=True)
class Divisor:
    """A size with the multiplier and the shift that divide by it. See `Divisor` in index.cuh."""

    value: Formula


@dataclass(frozen=True, slots=True)
class TensorMap:
    """A batch of matrices within a tensor, described for TMA. The offset and the strides are in bytes."""

    tensor: str
    offset: Formula
    sizes: Formulas  # elements in a line, lines in a matrix, and matrices
    strides: Formulas  # of the lines and of the matrices


KernelArgument: TypeAlias = Address | HostScalar | Size | Divisor | TensorMap


@dataclass(frozen=True, slots=True)
class Allocate:
    """A step that makes an uninitialized tensor with this name."""

    tensor: str
    dtype: torch.dtype
    shape: Formulas
    strides: Formulas


@dataclass(frozen=True, slots=True)
class Free:
    """A step that drops a temporary after its last use."""

    tensor: str


@dataclass(frozen=True, slots=True)
class LaunchKernel:
    """A step that launches a kernel on the current stream."""

    kernel: Kernel
    blocks: Formula
    arguments: tuple[KernelArgument, ...]


@dataclass(frozen=True, slots=True)
class View:
    """`as_strided` of a tensor, with the offset counted from its first element."""

    tensor: str
    shape: Formulas
    strides: Formulas
    offset: Formula


@dataclass(frozen=True, slots=True)
class CallLibrary:
    """`torch.<function>(*operands, **scalars, out=out)`."""

    function: Literal["mm", "addmm", "bmm", "baddbmm"]
    operands: tuple[View, ...]
    scalars: tuple[tuple[str, float], ...]
    out: View


Step: TypeAlias = Allocate | Free | LaunchKernel | CallLibrary


@dataclass(frozen=True, slots=True)
class Executable:
    """The calls that a variant serves, and the steps that it takes for each."""

    guards: Guards
    steps: tuple[Step, ...]
    results: tuple[str, ...]  # the tensors that a call returns

    @property
    def kernels(self) -> list[Kernel]:
        return [step.kernel for step in self.steps if isinstance(step, LaunchKernel)]
