"""A compiled segment: a fusion, its short list of variants, and what happens when none fits a call."""

import logging
import threading
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from fx_fuser.codegen.overlap import Overlap
from fx_fuser.compat.gc import collector_paused
from fx_fuser.compat.logs import output_code
from fx_fuser.compile.autotune import fastest_schedule, timed_gain
from fx_fuser.compile.check_results import verified
from fx_fuser.compile.failures import report_failure
from fx_fuser.compile.variants import Variant, compile_variant
from fx_fuser.ir.index import Symbol
from fx_fuser.ir.tensor.evaluator import evaluate
from fx_fuser.ir.tensor.nodes import Fusion, Node
from fx_fuser.ir.tensor.verifier import verify
from fx_fuser.options import Options
from fx_fuser.runtime import arguments as args
from fx_fuser.runtime.devices import Launcher, Runner, device_of
from fx_fuser.runtime.dispatch import Dispatcher
from fx_fuser.schedule import default_schedule
from fx_fuser.schedule.gain import Judge, estimated_gain
from fx_fuser.schedule.together import Chooser
from fx_fuser.toolchain import carried

_log = logging.getLogger(__name__)
_compiling = threading.RLock()

SizeValues = Mapping[Symbol, int]


class Request(NamedTuple):
    """A call that a segment is to have a variant for."""

    segment: "CompiledSegment"
    sizes: SizeValues
    misaligned: frozenset[int] = frozenset()


class CompiledSegment:
    """A fusion with the variants compiled so far. `run(*arguments)` gives its outputs, and compiles when none fits.

    `guarded` callers vouch for the dtypes, devices and shapes.
    """

    def __init__(
        self,
        fusion: Fusion,
        device: torch.device,
        options: Options,
        labels: Mapping[Node, str] | None = None,
        guarded: bool = False,
        choose: Chooser = default_schedule,
    ) -> None:
        self.fusion, self.options, self.labels = fusion, options, labels or {}
        self.device = device_of(device)
        self.sources = args.size_sources(fusion)
        self.variants: list[Variant] = []
        self.failure: Exception | None = None
        self.family: Family | None = None
        self.overlap = Overlap()  # what holds around every call of it
        self._guarded, self._choose = guarded, choose
        self.unbuilt: list[Variant] = []  # those that came out of a pickle
        self._dispatcher = Dispatcher(guarded, on_miss=self._miss)
        self.run: Runner = self._dispatcher.run

    def __reduce__(self) -> tuple[Any, ...]:
        """The variants go without their launchers, and `restore` finds those again."""
        settings = self.device.device, self.options, self.labels, self._guarded, self._choose
        state = {
            "family": self.family,
            "overlap": self.overlap,
            "unbuilt": [replace(variant, program=None) for variant in self.variants],
        }
        return _unpickled, (self.fusion.nodes, self.fusion, *settings), state

    def variant_for(self, sizes: SizeValues, misaligned: frozenset[int] = frozenset()) -> Variant | None:
        return next((variant for variant in self.variants if variant.serves(sizes, misaligned)), None)

    def _miss(self, *arguments: Any) -> tuple[torch.Tensor, ...]:
        """Serve a call that no executable took: by copying its arguments, by a new variant, or else on ATen."""
        fusion, device = self.fusion, self.device.device
        if device.type == "cuda" and torch.cuda.current_device() != device.index:
            with torch.cuda.device(device):
                return self.run(*arguments)
        args.check_types(fusion, arguments, device)
        sizes = {symbol: int(args.read_size(source, arguments)) for symbol, source in self.sources.items()}
        args.check_shapes(fusion, arguments, sizes)
        laid_out = list(arguments)
        for node in args.tensor_inputs(fusion):
            laid_out[node.position] = args.laid_out(node, arguments[node.position], sizes, self._guarded)
        misaligned = args.misaligned_inputs(fusion, laid_out)
        if not self.failure and self.variant_for(sizes, misaligned) is None:
            prepare([Request(self, sizes, misaligned), *(self.family.requests(self, sizes) if self.family else ())])
        if self.variant_for(sizes, misaligned) is None:
            return evaluate(fusion, arguments, device)
        results = self.run(*laid_out)
        return tuple(
            result if output.into is None else _written_back(arguments[output.into.position], result)
            for output, result in zip(fusion.outputs, results, strict=True)
        )

    def compile(
        self, sizes: SizeValues, misaligned: frozenset[int] = frozenset(), for_all_sizes: bool = False
    ) -> Variant:
        """The variant that such a call would get next. Nothing is built or kept."""
        verify(self.fusion)
        device, choose = self.device.device, self._choose
        judge: Judge = estimated_gain
        if self.options.autotune and device.type == "cuda":
            choose = partial(fastest_schedule, device=device, compiler=self.options.compiler)
            judge = partial(timed_gain, device=device, compiler=self.options.compiler)
        return compile_variant(
            self.fusion,
            self.labels,
            sizes,
            misaligned,
            self.variants,
            self.device.target,
            choose,
            self.overlap,
            for_all_sizes,
            judge,
        )

    def add(self, variant: Variant, launchers: Sequence[Launcher]) -> None:
        self._dispatcher.add(variant.executable, launchers, self.device)
        self.variants.append(variant)
        carried.offer(carried.images_of(variant.executable.kernels))
        for kernel in variant.executable.kernels:
            output_code.debug("Output code:\n%s", kernel.source)
        self.run = self._dispatcher.run
        if self.options.verify:
            self.run = verified(self.run, self.fusion, self.device.device)

    def fail(self, error: Exception, sizes: SizeValues, misaligned: frozenset[int]) -> None:
        """Give up compiling. The calls that no variant serves yet will run on ATen."""
        report_failure(error, self.fusion, sizes, misaligned)
        self.failure = error


class Family:
    """The segments of one graph. When one meets new sizes the others soon will, so all are built together."""

    def __init__(self) -> None:
        self._members: dict[tuple[CompiledSegment, tuple[Hashable, ...]], None] = {}

    def add(self, segment: CompiledSegment, names: Sequence[Hashable]) -> None:
        """`names` holds the graph's own name for each of the segment's sizes."""
        self._members[segment, tuple(names)] = None
        segment.family = self

    def requests_at(self, values: Mapping[Hashable, int]) -> list[Request]:
        return [
            Request(segment, {symbol: values[name] for symbol, name in zip(segment.sources, names, strict=True)})
            for segment, names in self._members
            if all(name in values for name in names)
        ]

    def requests(self, caller: CompiledSegment, sizes: SizeValues) -> list[Request]:
        names = next(names for segment, names in self._members if segment is caller)
        return self.requests_at(dict(zip(names, sizes.values(), strict=True)))


def prepare(requests: Sequence[Request]) -> None:
    """See that each segment has a variant for these sizes and alignments, with one build for all."""
    with _compiling:
        _build_all(plan_variants(requests))


@collector_paused()
def plan_variants(requests: Sequence[Request]) -> dict[CompiledSegment, Variant]:
    """The variants that are missing, as far as their CUDA text."""
    fresh: dict[CompiledSegment, Variant] = {}
    for segment, sizes, misaligned in requests:
        if segment not in fresh and not segment.failure and not segment.variant_for(sizes, misaligned):
            try:
                fresh[segment] = segment.compile(sizes, misaligned)
            except Exception as error:
                segment.fail(error, sizes, misaligned)
    return fresh


def cover_all_sizes(segments: Sequence[CompiledSegment]) -> None:
    """Give each segment with symbolic sizes the variant that serves them all, without waiting for it to miss."""
    with _compiling:
        symbolic = (segment for segment in segments if segment.sources and segment.variants)
        _build_all({segment: segment.compile(segment.variants[0].seen, for_all_sizes=True) for segment in symbolic})


def restore(segments: Sequence[CompiledSegment]) -> None:
    """Make unpickled segments ready to run."""
    with _compiling:
        while fresh := {segment: segment.unbuilt.pop(0) for segment in segments if segment.unbuilt}:
            _build_all(fresh)


def _unpickled(nodes: Sequence[Node], *arguments: Any) -> CompiledSegment:
    """The nodes come first, operands before users, so that pickle never has to descend a long chain."""
    return CompiledSegment(*arguments)


def _build_all(fresh: Mapping[CompiledSegment, Variant]) -> None:
    for place in dict.fromkeys((segment.device, segment.options.compiler) for segment in fresh):
        _build({s: variant for s, variant in fresh.items() if (s.device, s.options.compiler) == place})


def _build(fresh: Mapping[CompiledSegment, Variant]) -> None:
    first = next(iter(fresh))
    kernels = [kernel for variant in fresh.values() for kernel in variant.executable.kernels]
    _log.info("building %d kernels for %d segments", len(kernels), len(fresh))
    try:
        launchers = iter(first.device.build(kernels, first.options.compiler))
    except Exception as error:
        if len(fresh) == 1:
            first.fail(error, fresh[first].seen, fresh[first].misaligned)
        else:
            for segment, variant in fresh.items():  # so that one bad kernel costs only its own segment
                _build({segment: variant})
        return
    for segment, variant in fresh.items():
        try:
            segment.add(variant, [next(launchers) for _ in variant.executable.kernels])
        except Exception as error:
            segment.fail(error, variant.seen, variant.misaligned)


def _written_back(argument: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    return argument if result is argument else argument.copy_(result)
