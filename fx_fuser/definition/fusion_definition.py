"""The object that nvFuser's programs are written against."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch

from fx_fuser.codegen.assemble import Launch
from fx_fuser.codegen.kernel import prelude
from fx_fuser.compat.internals import without_data
from fx_fuser.compile.check_results import differences
from fx_fuser.definition.cache import Compiled
from fx_fuser.definition.errors import DefinitionError, NothingDefined, SignatureError, ValidationError, missing
from fx_fuser.definition.execution import BoundDefinition, device_for
from fx_fuser.definition.handles import Handle, Recorder, Scalar, Tensor, Vector
from fx_fuser.definition.layouts import describe_layout
from fx_fuser.definition.loops import Scheduler, by_hand
from fx_fuser.definition.ops import OPERATIONS
from fx_fuser.definition.ops.operands import WrongKind
from fx_fuser.definition.sizes import Sizes
from fx_fuser.definition.statements import Statement, trace_for
from fx_fuser.definition.trace import Fused, Host, Trace, Unsigned
from fx_fuser.ir.tensor.build import IllFormed, represent
from fx_fuser.ir.tensor.complex import Complex
from fx_fuser.ir.tensor.printer import format_fusion
from fx_fuser.ir.tensor.value import Value
from fx_fuser.options import Options, is_emulating
from fx_fuser.runtime.arguments import ArgumentError
from fx_fuser.schedule import default_schedule
from fx_fuser.schedule.schedule import Schedule
from fx_fuser.script.datatype import DataType
from fx_fuser.script.text import definition_text, literal, script_text, tensor_text
from fx_fuser.target import VECTOR_BYTES

Device = torch.device | str | int | None

_REMEMBERED = 4096  # sets of input shapes
# They tune nvFuser's own compiler, or choose between schedules that it keeps.
_IGNORED_SWITCHES = ("override_user_schedule", "_enable_options", "_disable_options")
_PLAIN_TYPES: tuple[type, ...] = (int, float, complex, str)
_SOME_SIZE = 1024  # stands for -1 where kernels are wanted before any call


class Namespace:
    """`fd.ops` or `fd.ir`."""

    def __init__(self, record: Recorder, name: str) -> None:
        self._record, self._prefix = record, f"{name}."

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or self._prefix + name not in OPERATIONS:
            raise missing(name if name.startswith("_") else f"fd.{self._prefix}{name}")
        return partial(self._record, self._prefix + name)

    def __dir__(self) -> list[str]:
        return [path.removeprefix(self._prefix) for path in OPERATIONS if path.startswith(self._prefix)]


class FusionDefinition:
    """Write it in a `with` block, or in the `definition` method of a subclass, and then `execute` it.

    `id` and `max_length` concern nvFuser's cache of definitions, and mean nothing here.
    """

    def __init__(self, id: int | None = None, max_length: int | None = None) -> None:
        self.ops, self.ir = Namespace(self._record, "ops"), Namespace(self._record, "ir")
        self.fusion = self._fusion = FusionView(self)  # users of nvFuser's `LRUCache` delete the second name
        self.fec = Compiled()
        self.fake_inputs: list[Any] | None = None  # those of the last call with `save_repro_inputs`
        self._statements: list[Statement] = []
        self._draft = Trace(Sizes())
        self._values: list[Any] = []
        self._is_open = self._is_complete = self._takes_vectors = False
        self._last: BoundDefinition | None = None
        self._failure: BaseException | None = None

    def __enter__(self) -> Self:
        if self._is_complete:
            raise DefinitionError("this definition is complete; make a new FusionDefinition")
        self._is_open = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._is_open, self._is_complete, self._failure = False, True, error

    def __getattr__(self, name: str) -> Any:
        raise missing(f"FusionDefinition.{name}")

    def __repr__(self) -> str:
        return definition_text(map(str, self._statements)) + "\n"

    def definition(self) -> None:
        raise NothingDefined("nothing is defined; use `with FusionDefinition() as fd`, or override `definition`")

    def define_tensor(self, *arguments: Any, **keywords: Any) -> Tensor:
        """Takes `(shape, contiguity, dtype, is_cpu, stride_order)`, `(sizes, strides, ...)`, or a rank."""
        second = arguments[1] if len(arguments) > 1 and isinstance(arguments[1], Sequence) else ()
        if "strides" in keywords or any(type(entry) is int for entry in second):
            return self._define_strided(*arguments, **keywords)
        if "ndims" in keywords or (arguments and isinstance(arguments[0], int)):
            rank, *rest = (keywords.pop("ndims"), *arguments) if "ndims" in keywords else arguments
            arguments = ([-1] * rank, False, *rest)
        return self._record("define_tensor", *arguments, **keywords)

    def _define_strided(
        self,
        sizes: Sequence[int],
        strides: Sequence[int],
        dtype: DataType = DataType.Float,
        static_sizes: bool = False,
        is_cpu: bool = False,
    ) -> Tensor:
        if len(sizes) != len(strides):
            raise DefinitionError(f"fd.define_tensor: {len(sizes)} sizes do not go with {len(strides)} strides")
        contiguity, order = describe_layout(sizes, strides)
        shape = [size if static_sizes or size == 1 else -1 for size in sizes]
        return self.define_tensor(shape=shape, contiguity=contiguity, dtype=dtype, is_cpu=is_cpu, stride_order=order)

    def from_pytorch(self, tensor: torch.Tensor, static_sizes: bool = False) -> Tensor:
        if not isinstance(tensor, torch.Tensor) or tensor.dtype not in [member.value for member in DataType]:
            raise DefinitionError(f"fd.from_pytorch: there is no DataType for {getattr(tensor, 'dtype', type(tensor))}")
        is_cpu = tensor.is_cpu and tensor.dim() == 0 and torch.cuda.is_available() and not is_emulating()
        return self._define_strided(tensor.shape, tensor.stride(), DataType(tensor.dtype), static_sizes, is_cpu)

    def define_scalar(self, value: complex | DataType | None = None, dtype: DataType | None = None) -> Scalar:
        """A constant or, with no value, an argument."""
        if isinstance(value, DataType):
            value, dtype = None, value
        return self._record("define_scalar", value, **({"dtype": dtype} if dtype else {}))

    define_constant = define_scalar

    def define_vector(self, values: Any = None, dtype: DataType = DataType.Int, *, size: int | None = None) -> Vector:
        """Integers and scalars or, given only how many, an argument."""
        if values is None or isinstance(values, int):
            self._takes_vectors = True
            return self._record("define_vector", size=size if values is None else values)
        return self._record("define_vector", values, dtype=dtype)

    def add_output(self, output: Tensor | Scalar, alias_input: Any = None, stride_order: Any = None) -> None:
        """With `alias_input`, the value is written into that argument and is not returned."""
        if isinstance(alias_input, Sequence):
            alias_input, stride_order = None, alias_input
        given = {"alias_input": alias_input, "stride_order": stride_order}
        self._record("add_output", output, **{name: value for name, value in given.items() if value is not None})

    def _record(self, path: str, /, *arguments: object, **keywords: object) -> Any:
        if not self._is_open:
            raise DefinitionError(f"fd.{path}: a definition can be added to only inside its `with` block")
        statement = Statement(
            path, self._plain(path, arguments), {k: self._plain(path, x) for k, x in keywords.items()}
        )
        try:
            results = statement.run(self._draft, self._values)
        except IllFormed as error:
            kind = SignatureError if isinstance(error, WrongKind) else DefinitionError
            raise kind(f"fd.{path}: {error}") from None
        first = len(self._values) - len(results)
        handles = tuple(self._handle(index, value) for index, value in enumerate(results, first))
        self._statements.append(replace(statement, results=handles))
        return handles[0] if len(handles) == 1 else handles or None

    def _plain(self, path: str, x: Any) -> Any:
        """A copy that prints as Python, and that later changes to the caller's lists do not reach."""
        match x:
            case Handle() if x.record != self._record:
                raise DefinitionError(f"fd.{path}: {x} belongs to another definition")
            case Handle() | DataType() | bool() | None:
                return x
            case list() | tuple() | range():
                return [self._plain(path, item) for item in x]
            case np.generic():
                return self._plain(path, x.item())
            case int() | float() | complex() | str():
                return next(kind(x) for kind in _PLAIN_TYPES if isinstance(x, kind))
        raise SignatureError(f"fd.{path}: a definition cannot hold a {type(x).__module__}.{type(x).__name__}")

    def _handle(self, index: int, value: Value | Complex | list[Host]) -> Handle:
        if isinstance(value, list):
            return Vector(self._record, index, len(value))
        part, dtype = (
            (value.real, value.part_dtype.to_complex()) if isinstance(value, Complex) else (value, value.dtype)
        )
        named = DataType.UInt64 if isinstance(value, Unsigned) else DataType(dtype)
        return (Scalar if isinstance(part, Host) else Tensor)(self._record, index, named, len(value.shape))

    def execute(
        self, inputs: Iterable[Any], *, device: Device = None, schedule: Scheduler | None = None, **switches: object
    ) -> list[torch.Tensor]:
        """`schedule` is called with the `Loops` of each kernel, and returns new ones, a `Schedule`, or None."""
        arguments = self._arguments(self._switched(inputs, switches))
        return self._call(self._bound_to(arguments, device, schedule), arguments)

    def validate(
        self,
        inputs: Iterable[Any],
        reference_outputs: Sequence[torch.Tensor] | None = None,
        device: Device = None,
        **switches: object,
    ) -> list[torch.Tensor]:
        """Execute, and raise unless the outputs are close to these or, given none, each kernel's are to ATen's."""
        arguments = self._arguments(self._switched(inputs, switches))
        if reference_outputs is None:
            _require_data(arguments)
            return self._call(self._prepare(arguments, device, None, Options(verify=True)), arguments)
        outputs = self._call(self._bound_to(arguments, device, None), arguments)
        found, wanted = ([list(x.shape) for x in xs] for xs in (outputs, reference_outputs))
        if found != wanted:
            raise ValidationError(f"the outputs have shapes {found}, not {wanted}")
        for number, (output, reference) in enumerate(zip(outputs, reference_outputs, strict=True)):
            if difference := differences(output, reference.to(output.device)):
                raise ValidationError(f"output {number} differs from its reference {difference}")
        return outputs

    def _switched(self, inputs: Iterable[Any], switches: dict[str, object]) -> Iterable[Any]:
        """The inputs, once what nvFuser's keywords of `execute` ask for is done."""
        for name, value in switches.items():
            if name == "save_repro_inputs" and value:
                inputs = inputs if isinstance(inputs, torch.Tensor) else list(inputs)
                self.fake_inputs = without_data(inputs)
            elif bool(value) != (name == "auto_schedule") and name not in _IGNORED_SWITCHES:
                raise missing(f"execute({name}={value!r})")
        return inputs

    def _call(self, bound: BoundDefinition, arguments: list[Any]) -> list[torch.Tensor]:
        self._last = bound
        try:
            return self._draft.boundary.leave(bound(arguments), arguments)
        except struct.error:
            self._check_ranges(arguments)
            raise

    def _check_ranges(self, arguments: list[Any]) -> None:
        for node, x in zip(self._draft.inputs, arguments, strict=True):
            if isinstance(x, int) and not node.dtype.is_floating_point and represent(x, node.dtype) != x:
                raise ArgumentError(f"argument {node.position} is {x}, which {DataType(node.dtype)!r} cannot hold")

    def _complete(self) -> None:
        if not self._is_complete:
            if self._is_open:
                raise DefinitionError("a definition can be executed only after its `with` block")
            with self:
                self.definition()
        if self._failure:
            raise DefinitionError(f"the definition was cut short by an error: {self._failure}")

    def _arguments(self, inputs: Iterable[Any]) -> list[Any]:
        """The caller's inputs as the kernels take them."""
        self._complete()
        if isinstance(inputs, torch.Tensor):
            raise ArgumentError("the inputs must be a list, not one tensor")
        if self._takes_vectors:
            inputs = (item for x in inputs for item in (x if isinstance(x, list | tuple) else [x]))
        arguments = [x.item() if isinstance(x, np.generic) else x for x in inputs]
        boundary = self._draft.boundary
        if len(arguments) != (count := len(self._draft.inputs) - boundary.added):
            raise ArgumentError(f"the definition takes {count} arguments, not {len(arguments)}")
        return boundary.enter(arguments) if boundary.entries else arguments

    def _bound_to(self, arguments: list[Any], device: Device, schedule: Scheduler | None) -> BoundDefinition:
        key: list[Any] = [
            (x.shape, x.stride(), x.dtype, x.device) if isinstance(x, torch.Tensor) else type(x) for x in arguments
        ]
        sizes = [arguments[position] for position in self._draft.size_arguments]
        key += [device, schedule, *[size for size in sizes if isinstance(size, int)]]
        key += [repr(arguments[position]) for position in self._draft.value_arguments]
        bindings = self.fec.bindings
        bound = bindings.get(signature := tuple(key))
        if bound is None:
            _require_data(arguments)
            if len(bindings) >= _REMEMBERED:
                bindings.clear()
            bound = bindings[signature] = self._prepare(arguments, device, schedule)
        return bound

    def _prepare(
        self, arguments: list[Any], requested: Device, schedule: Scheduler | None, options: Options | None = None
    ) -> BoundDefinition:
        if hasattr(type(self), "schedule"):
            raise missing("`schedule` method and fd.sched; pass a function to execute(inputs, schedule=...) instead")
        device = device_for(arguments, requested)
        # A schedule that is written by hand is written for the sizes at hand.
        trace = trace_for(self._statements, arguments, device.type == "cuda", symbolic=schedule is None)
        if schedule is None:
            return BoundDefinition(trace, device, {} if options else self.fec.segments, default_schedule, options)
        bound = BoundDefinition(trace, device, {}, partial(by_hand, schedule))
        list(bound.launches())  # a refusal must reach the caller, and not pass for a failure of the compiler
        return bound

    def launches_for(self, inputs: Iterable[Any], schedule: Scheduler | None = None) -> list[Launch]:
        """The kernels that these inputs would launch. Nothing is built or run, so meta tensors will do."""
        return list(self._prepare(self._arguments(inputs), None, schedule).launches())

    def schedules_for(self, inputs: Iterable[Any], schedule: Scheduler | None = None) -> list[Schedule]:
        return [body.schedule for launch in self.launches_for(inputs, schedule) for body in launch.bodies]

    def cuda_code_for(self, inputs: Iterable[Any], intrinsic_code: bool = False) -> str:
        """`intrinsic_code` puts the device library in front, which makes a file that nvcc takes."""
        return _source(self.launches_for(inputs), intrinsic_code)

    def last_cuda_code(self, intrinsic_code: bool = False) -> str:
        if self._last is None:
            raise DefinitionError("the definition has not been executed; use cuda_code_for(inputs)")
        return _source(self._last.launches(), intrinsic_code)

    def _example_inputs(self) -> list[Any]:
        """Contiguous tensors that hold no data, as the kernels take them."""
        examples: list[Any] = []
        for node in self._draft.inputs:
            shape = [size if isinstance(size, int) else _SOME_SIZE for size in node.shape]
            is_tensor = node in self._draft.tensors
            examples.append(torch.empty(shape, dtype=node.dtype, device="meta") if is_tensor else _SOME_SIZE)
        return examples

    def fusion_ir(self) -> str:
        """The IR of each fusion, with the sizes of the last call if there was one."""
        trace = self._last.trace if self._last else self._draft
        fusions = [step.fusion for step in trace.steps if isinstance(step, Fused)]
        return "\n\n".join(map(format_fusion, fusions if self._last else [*fusions, trace.fusion_of(trace.outputs)]))

    def repro_script_for(self, inputs: Iterable[Any] | None = None) -> str:
        """A script that runs this definition on made-up tensors with the layouts of these."""
        return script_text(repr(self).rstrip(), map(_input_text, () if inputs is None else inputs))

    def last_repro_script(self) -> str:
        if self.fake_inputs is None:
            raise DefinitionError("the definition has not been executed with save_repro_inputs=True")
        return self.repro_script_for(self.fake_inputs)


class FusionView:
    """`fd.fusion`, for looking inside."""

    def __init__(self, definition: FusionDefinition) -> None:
        self._definition = definition

    def __getattr__(self, name: str) -> Any:
        raise missing(f"fd.fusion.{name}")

    def __repr__(self) -> str:
        self._definition._complete()
        return repr(self._definition)

    def print_math(self) -> str:
        """Like `print_kernel`, it prints the text as `nvfuser` does, and returns it as `nvfuser_direct` does."""
        print(text := self._definition.fusion_ir())
        return text

    def print_kernel(self) -> str:
        """The CUDA of the last call or, before any, for contiguous inputs with 1024 for each size that is open."""
        fd = self._definition
        fd._complete()
        try:
            bound = fd._last or fd._prepare(fd._example_inputs(), None, None)
            print(text := _source(bound.launches(), with_library=False))
        except ArgumentError as error:
            raise DefinitionError("its sizes cannot be guessed: execute it, or use cuda_code_for(inputs)") from error
        return text


def _require_data(arguments: Sequence[Any]) -> None:
    for position, x in enumerate(arguments):
        if isinstance(x, torch.Tensor) and x.is_meta:
            raise ArgumentError(f"argument {position} is a meta tensor, which holds no data")


def _source(launches: Iterable[Launch], with_library: bool) -> str:
    kernels = dict.fromkeys(launch.kernel.source for launch in launches)
    return "\n".join([prelude(), *kernels] if with_library else kernels)


def _input_text(x: object) -> str:
    if not isinstance(x, torch.Tensor):
        if not all(isinstance(item, int | float | complex) for item in (x if isinstance(x, list | tuple) else [x])):
            raise ArgumentError(f"an input is a tensor, a number or a list of integers, not a {type(x).__name__}")
        return literal(x)
    offset = int(x.storage_offset()) * x.itemsize % VECTOR_BYTES // x.itemsize
    return tensor_text(x.shape, x.stride(), x.dtype, offset, on_host=x.is_cpu and x.dim() == 0)
