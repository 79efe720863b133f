"""One run over a definition's statements: the IR that they build, cut into steps wherever a library is called.

Every argument and every result of a step has a slot, and an `Input` node's position is its slot.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fx_fuser.definition.boundary import Boundary, Exit, check_scalar, check_tensor
from fx_fuser.definition.layouts import Order, natural_order, symbolic_strides
from fx_fuser.definition.sizes import Sizes
from fx_fuser.ir import index as ix
from fx_fuser.ir.dtypes import is_narrow_float
from fx_fuser.ir.index import Index, Shape, Symbol
from fx_fuser.ir.layout import contiguous_strides, dense_strides
from fx_fuser.ir.tensor import build
from fx_fuser.ir.tensor.nodes import Constant, Fusion, Input, Node, Output, Reindex, axes_of
from fx_fuser.ir.tensor.value import Value
from fx_fuser.ir.traversal import postorder


class Host(Value):
    """nvFuser's `Scalar`: a number, which has less say in promotion than a tensor of no axes."""


class Unsigned(Value):
    """A tensor of `UInt64`, held as the same bits in `Int`. Attention's seed is one. An op would take it for signed."""


@dataclass(frozen=True, eq=False)
class Ordered(Value):
    """A tensor that is to have this layout, should it be an output."""

    order: Order


@dataclass(frozen=True, slots=True)
class Read:
    """An operand of a library call: what a slot holds, or a strided view of it."""

    slot: int
    view: tuple[Shape, Shape, Index] | None = None  # shape, strides and offset


@dataclass(frozen=True, slots=True)
class Fused:
    """A step that runs a fusion."""

    fusion: Fusion
    slots: range  # one for each output


@dataclass(frozen=True, slots=True)
class LibraryCall:
    """A step that calls a function of torch between two fusions."""

    function: Callable[..., Sequence[torch.Tensor]]  # of the device, and then of the operands
    operands: tuple[object, ...]  # each a `Read`, or a constant
    slots: range


class Trace:
    """`arguments` is None while the definition is being written. `on_gpu` says where the kernels will run."""

    def __init__(self, sizes: Sizes, arguments: Sequence[Any] | None = None, on_gpu: bool = True) -> None:
        self.sizes, self._arguments, self._on_gpu = sizes, arguments, on_gpu
        self.inputs: list[Input] = []  # the caller's arguments
        self.size_arguments: dict[int, Index] = {}  # the integers among them that shapes depend on
        self.value_arguments: set[int] = set()  # the scalars among them whose values have become constants
        self.boundary = Boundary()
        self.steps: list[Fused | LibraryCall] = []
        self.outputs: list[Output] = []
        # By the object and not its node, which a copy shares: the arguments written in place, and what is written.
        self.written: dict[Value, Output] = {}
        self._returned: dict[int, Value] = {}  # the outputs that may turn out to be written arguments, by number
        self.labels: dict[Node, str] = {}
        self.names: dict[str, Index] = {}  # what the formulas of `fd.ir` may mention
        self._stored: dict[Node, Node] = {}
        self.tensors: dict[Node, Value] = {}  # the caller's tensors, as their declarations gave them
        self._open_sizes: dict[Node, Index] = {}
        # Until the arguments are all declared their number is unknown, so results are kept well clear of them.
        self.slot_count = 1 << 16 if arguments is None else len(arguments)

    def tensor_argument(self, declared: Sequence[int], dtype: torch.dtype, is_cpu: bool) -> Value:
        position, name = len(self.inputs), f"a{len(self.inputs)}"
        given = None if self._arguments is None else self._arguments[position]
        if self._arguments is not None:
            check_tensor(position, given, declared, dtype)
        if is_cpu if given is None else not declared and given.is_cpu and (is_cpu or self._on_gpu):
            return self._declare_tensor(build.scalar_input(position, dtype))
        actual = [None] * len(declared) if given is None else given.shape
        shape = tuple(
            self.sizes.unknown(f"{name}_size{axis}", actual[axis]) if size == -1 else size
            for axis, size in enumerate(declared)
        )
        strides = contiguous_strides(shape)
        if given is not None:
            strides = symbolic_strides(name, shape, given.stride(), self.sizes)
        return self._declare_tensor(build.tensor_input(position, shape, strides, dtype))

    def is_argument(self, x: Value) -> bool:
        """Whether it is one of the caller's tensors, and not a copy of one."""
        return self.tensors.get(x.node) is x

    def scalar_argument(self, dtype: torch.dtype) -> Host:
        position = len(self.inputs)
        if self._arguments is not None:
            check_scalar(position, self._arguments[position], dtype)
        passed = torch.float64 if is_narrow_float(dtype) else dtype  # so that the kernel rounds it
        return Host(build.cast(self._declare(build.scalar_input(position, passed)), dtype))

    def size_argument(self, position: int) -> Index:
        value = None if self._arguments is None else int(self._arguments[position])
        return self.size_arguments.setdefault(position, self.sizes.unknown(f"a{position}_value", value))

    def value_of_argument(self, position: int) -> object:
        """A scalar argument as a constant. It is None while the definition is being written."""
        self.value_arguments.add(position)
        return None if self._arguments is None else self._arguments[position]

    def open_size(self, node: Node) -> Index:
        """A name for a size that only a call can give."""
        return self._open_sizes.setdefault(node, self.sizes.unknown(f"computed{len(self._open_sizes)}", None))

    def returns(self, x: Value, strides: Shape, convert: Exit | None = None, may_alias: bool = True) -> None:
        """Add an output. If `x` is written into an argument, or is one that has been, the caller gets that argument."""
        written = self.written.get(x)
        if may_alias and (written or not self.is_argument(x)):
            self._returned[len(self.outputs)] = x
        if convert:
            self.boundary.exits[sum(other.into is None for other in self.outputs)] = convert
        self.outputs.append(Output(written.value if written else self.current(x).node, strides))

    def _declare_tensor(self, node: Input) -> Value:
        return self.tensors.setdefault(self._declare(node), Value(node))

    def _declare(self, node: Input) -> Input:
        self.inputs.append(node)
        return node

    def natural_strides(self, x: Value) -> Shape:
        return dense_strides(x.shape, x.order if isinstance(x, Ordered) else natural_order(x.node, self.sizes))

    def current(self, x: Value) -> Value:
        """The value, read from memory if an earlier step has put it there."""
        return Value(self._stored[x.node]) if type(x) is Value and x.node in self._stored else x

    def store(self, values: Sequence[Value]) -> list[Value]:
        """End a step with these values in memory."""
        fresh = {x.node: x for x in values if not _in_memory(self._stored.get(x.node, x.node))}
        if fresh:
            step = self._fuse([Output(node, self.natural_strides(x)) for node, x in fresh.items()])
            for slot, output in zip(step.slots, step.fusion.outputs, strict=True):
                node = output.value
                self._stored[node] = build.tensor_input(slot, node.shape, output.strides, node.dtype)
        return [Value(self._stored.get(x.node, x.node)) for x in values]

    def call(
        self,
        function: Callable[..., Sequence[torch.Tensor]],
        operands: Sequence[object],
        results: Sequence[tuple[Shape | None, torch.dtype]],
    ) -> list[Value]:
        """Call a library, whose results are contiguous. One with no shape is a scalar on the host."""
        computed = [x for x in operands if isinstance(x, Value) and _operand(x) is None]
        stored: dict[object, Value] = dict(zip(computed, self.store(computed), strict=True))
        reads = tuple(_operand(stored.get(x, x)) for x in operands)
        self.steps.append(LibraryCall(function, reads, slots := self._take_slots(len(results))))
        return [
            Value(build.scalar_input(slot, dtype))
            if shape is None
            else Value(build.tensor_input(slot, shape, contiguous_strides(shape), dtype))
            for slot, (shape, dtype) in zip(slots, results, strict=True)
        ]

    def finish(self) -> list[int]:
        """Add the last step, and give the slots of what the caller gets back."""
        ready: dict[int, int] = {}
        for number, output in enumerate(self.outputs):
            node = output.value
            written = self.written.get(self._returned[number]) if number in self._returned else None
            if written and written.into:
                ready[number] = written.into.position
            elif isinstance(node, Input) and node not in self.inputs and output.into is None:
                laid_out = node.strides == build.normal_strides(node.shape, output.strides)
                if laid_out and node.position not in ready.values():
                    ready[number] = node.position
        if rest := [number for number in range(len(self.outputs)) if number not in ready]:
            ready |= zip(rest, self._fuse([self.outputs[number] for number in rest]).slots, strict=True)
        return [ready[number] for number, output in enumerate(self.outputs) if output.into is None]

    def fusion_of(self, outputs: Sequence[Output]) -> Fusion:
        """It takes all the caller's arguments, since any of them may give a size."""
        reached = postorder((output.value for output in outputs), lambda node: node.operands)
        inputs = dict.fromkeys((*self.inputs, *(node for node in reached if isinstance(node, Input))))
        own = {position: ix.size_symbol(f"a{position}_value") for position in self.size_arguments}
        sizes: list[tuple[Symbol, int]] = [(s, p) for p, s in own.items() if self.size_arguments[p] == s.expr]
        return Fusion(tuple(inputs), tuple(outputs), tuple(sizes))

    def _fuse(self, outputs: Sequence[Output]) -> Fused:
        self.steps.append(step := Fused(self.fusion_of(outputs), self._take_slots(len(outputs))))
        return step

    def _take_slots(self, count: int) -> range:
        self.slot_count += count
        return range(self.slot_count - count, self.slot_count)


def _in_memory(node: Node) -> bool:
    return isinstance(node, Input) and node.strides is not None


def _operand(x: object) -> object:
    """How a library gets this operand, or None if a kernel must compute it first."""
    match x:
        case Host(node=Constant(value=value)):
            return value
        case Host(node=Input(position=slot)):
            return Read(slot)
        case Value(node=Input(position=slot, strides=strides)) if strides is not None:
            return Read(slot)
        case Value(node=Reindex(operands=(Input(position=slot, strides=strides),)) as view) if strides is not None:
            axes, address = axes_of(view.shape), ix.dot(view.index, strides)
            steps = [ix.stride_of(address, axis) for axis in axes]
            forward = tuple(step for step in steps if step is not None and ix.at_most(0, step))
            offset = ix.substitute(address, dict.fromkeys(axes, 0))
            return Read(slot, (view.shape, forward, offset)) if len(forward) == len(axes) else None
    return None if isinstance(x, Value) else x
