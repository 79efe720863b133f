"""Running a trace: its fusions as kernels, and its library calls between them."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch

from fx_fuser.codegen.assemble import Launch
from fx_fuser.compile.segment import CompiledSegment
from fx_fuser.definition.trace import Fused, LibraryCall, Read, Trace
from fx_fuser.ir import index as ix
from fx_fuser.ir.tensor.evaluator import evaluate
from fx_fuser.ir.tensor.nodes import Fusion
from fx_fuser.options import Options, is_emulating
from fx_fuser.runtime.arguments import ArgumentError, argument_count
from fx_fuser.runtime.disjoint import overlap_check
from fx_fuser.runtime.layouts import is_lazy, resolved
from fx_fuser.schedule.together import Chooser
from fx_fuser.toolchain import declines_rocm

Segments = dict[tuple[Fusion, torch.device], CompiledSegment]
Results = Sequence[torch.Tensor]


def device_for(arguments: Sequence[Any], requested: torch.device | str | int | None) -> torch.device:
    """Where the tensors are. A meta tensor has no say, and nor has one on the CPU with no axes."""
    tensors = {place: x for place, x in enumerate(arguments) if isinstance(x, torch.Tensor) and not x.is_meta}
    devices = {place: x.device for place, x in tensors.items() if x.dim() or not x.is_cpu}
    usual = "cuda" if torch.cuda.is_available() and not is_emulating() else "cpu"
    device = torch.device(next(iter(devices.values()), usual) if requested is None else requested)
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    for place, found in devices.items():
        if found != device or found.type not in ("cuda", "cpu"):
            raise ArgumentError(f"argument {place} is on {found}, and the definition runs on {device}")
    return device


class BoundDefinition:
    """A definition for arguments of one set of shapes, strides and dtypes. Equal fusions share their `segments`."""

    def __init__(
        self, trace: Trace, device: torch.device, segments: Segments, choose: Chooser, options: Options | None = None
    ) -> None:
        self._returned = trace.finish()
        self.trace, self._device = trace, device
        self._on_aten = _runs_on_aten(device)
        home = torch.device("cpu") if self._on_aten else device  # its kernels can still be looked at
        self._segments: dict[Fusion, CompiledSegment] = {}
        for fusion in (step.fusion for step in trace.steps if isinstance(step, Fused)):
            if (fusion, device) not in segments:
                segments[fusion, device] = CompiledSegment(
                    fusion, home, options or Options(), trace.labels, True, choose
                )
            self._segments[fusion] = segments[fusion, device]

        # A result is dropped after the last step that reads it.
        last_use = {slot: number for number, step in enumerate(trace.steps) for slot in (*_reads(step), *step.slots)}
        self._steps = [
            (self._runner(step), [s for s, last in last_use.items() if last == number and s not in self._returned])
            for number, step in enumerate(trace.steps)
        ]
        self._tensors = [node.position for node in trace.inputs if node.strides is not None]
        self._written = [output.into.position for output in trace.outputs if output.into is not None]
        mutated = [self._tensors.index(position) for position in self._written]
        names = [str(position) for position in self._tensors]
        self._check_overlap = overlap_check(names, mutated, varying=range(len(names)))

    def __call__(self, arguments: Sequence[Any]) -> list[torch.Tensor]:
        if any(map(is_lazy, arguments)):
            if lazy := [position for position in self._written if is_lazy(arguments[position])]:
                raise ArgumentError(f"argument {lazy[0]} is written in place, so it cannot be lazily negated or zero")
            arguments = list(map(resolved, arguments))
        if self._written:
            self._check_overlap(*[arguments[position] for position in self._tensors])
            torch.autograd.graph.increment_version([arguments[position] for position in self._written])
        slots = list(arguments)
        for run, finished in self._steps:
            slots += run(slots)
            for slot in finished:
                slots[slot] = None
        return [slots[slot] for slot in self._returned]

    def launches(self) -> Iterator[Launch]:
        """What the call launches, in order, apart from libraries. Nothing is built or run to find out."""
        for step in self.trace.steps:
            if isinstance(step, Fused):
                segment = self._segments[step.fusion]
                sizes = {symbol: self.trace.sizes.hints[symbol] for symbol in segment.sources}
                program = (segment.variant_for(sizes) or segment.compile(sizes)).program
                assert program is not None
                yield from program.launches

    def _runner(self, step: Fused | LibraryCall) -> Callable[[list[Any]], Results]:
        if isinstance(step, LibraryCall):
            return partial(self._call_library, step.function, [self._concrete(x) for x in step.operands])
        if self._on_aten:
            if not declines_rocm():
                _notice_no_gpu()
            return partial(evaluate, step.fusion, device=self._device)
        segment, count = self._segments[step.fusion], argument_count(step.fusion)
        return lambda slots: segment.run(*slots[:count])

    def _concrete(self, operand: object) -> Callable[[list[Any]], Any]:
        if not isinstance(operand, Read):
            return lambda slots: operand
        slot, hints = operand.slot, self.trace.sizes.hints
        if operand.view is None:
            return lambda slots: slots[slot]
        shape, strides = ([ix.evaluate(x, hints) for x in xs] for xs in operand.view[:2])
        offset = ix.evaluate(operand.view[2], hints)
        return lambda slots: slots[slot].as_strided(shape, strides, slots[slot].storage_offset() + offset)

    def _call_library(
        self, function: Callable[..., Results], operands: Sequence[Callable[[list[Any]], Any]], slots: list[Any]
    ) -> Results:
        # The definition has fixed every dtype, and records no gradient.
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            return [result.contiguous() for result in function(self._device, *[read(slots) for read in operands])]


def _reads(step: Fused | LibraryCall) -> list[int]:
    if isinstance(step, Fused):
        return [node.position for node in step.fusion.inputs] + [position for _, position in step.fusion.sizes]
    return [operand.slot for operand in step.operands if isinstance(operand, Read)]


def _runs_on_aten(device: torch.device) -> bool:
    return not (device.type == "cpu" and is_emulating()) and (declines_rocm() or device.type == "cpu")


@cache
def _notice_no_gpu() -> None:
    logging.getLogger("fx_fuser").warning(
        "fx_fuser generates CUDA, so a definition with no CUDA tensor runs on ATen. "
        "Set FX_FUSER_EMULATE=1 to run its kernels on the emulator."
    )
