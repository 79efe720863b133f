"""Compiling cases and judging them. The kernels of a whole batch are built together."""

import random
import traceback
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from unittest import mock

import sympy
import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from fx_fuser.compile.segment import CompiledSegment, prepare
from fx_fuser.frontend import graph as pipeline
from fx_fuser.options import Options
from fx_fuser.passes.convert.sizes import expression
from fx_fuser.passes.decompose import decompositions
from fx_fuser.passes.graph.aliases import written_by
from fx_fuser.runtime import arguments as args
from fx_fuser.schedule.schedule import Feed
from fx_fuser.target import VECTOR_BYTES
from tests.fuzz import compare
from tests.fuzz.compare import Mismatch, Outcome
from tests.fuzz.generate import generate
from tests.fuzz.program import Program, spelled
from tests.fuzz.schedules import TARGETS, chooser
from tests.support.epilogues import always_tiled

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass(frozen=True)
class Way:
    route: str = "make_fx"  # or "torch.compile"
    dynamic: bool | None = False  # None: sizes become symbolic once they are seen to vary
    schedules: str = "default"  # or "proposal", or "random"
    target: str = "own"
    seed: int = 0
    tiled: bool = False  # large matmuls get our kernels, however little that gains


@dataclass(frozen=True)
class Case:
    program: Program
    way: Way

    def __str__(self):
        imports = "import torch\n\nfrom tests.fuzz.program import Input, Program\nfrom tests.fuzz.run import Way, check"
        return f"{imports}\n\nprogram = {self.program}\ncheck(program, {spelled(self.way)})\n"


@dataclass(frozen=True)
class Failure:
    case: Case
    error: Exception
    schedules: tuple

    @property
    def kind(self):
        """What must stay the same while the case shrinks."""
        if isinstance(self.error, Mismatch):
            return str(self.error).split(":")[0]
        return f"{type(self.error).__name__} in {traceback.extract_tb(self.error.__traceback__)[-1].name}"

    def __str__(self):
        places = [] if isinstance(self.error, Mismatch) else traceback.format_tb(self.error.__traceback__)[-3:]
        notes = "\n".join(
            [f"{''.join(places)}{type(self.error).__name__}: {str(self.error)[:1500]}", *map(str, self.schedules)]
        )
        return "".join(f"# {line}\n" for line in notes.splitlines()) + str(self.case)


class Untraceable(Exception):
    """PyTorch itself cannot make a right graph of the program."""


def draw(seed, ways=1, rows=None):
    """One program, to be run in several ways. With more than one, the first is how a user would run it."""
    rng = random.Random(f"ways of {seed}")
    route, dynamic = rng.choices(
        (("make_fx", False), ("make_fx", True), *(("torch.compile", d) for d in (False, True, None))), (87, 8, 2, 2, 1)
    )[0]
    program = generate(seed, 1 if dynamic is False else rng.choice((2, 3, 3, 6)), rows)
    route = "torch.compile" if program.calls_custom_ops else route  # `functionalize` alone cannot wrap them
    tiled = rows == "many"
    cases = [Case(program, Way(route, dynamic, tiled=tiled))] if ways > 1 else []
    while len(cases) < ways:
        schedules = rng.choice(("default", "proposal", "random"))
        target = rng.choice(("own", *TARGETS))
        cases.append(Case(program, Way(route, dynamic, schedules, target, rng.randrange(1000), tiled)))
    return cases


def check(program, way=Way()):
    tally = Counter()
    for failure in run([Case(program, way)], tally=tally):
        raise failure.error
    assert tally["calls"], "PyTorch cannot trace the program"


def run(cases, compiler="auto", tally=None):
    """The failures among these cases. `tally` counts what was tested."""
    tally = Counter() if tally is None else tally
    trials = [_Trial(case, Options(compiler=compiler), tally) for case in cases]
    with always_tiled() if any(case.way.tiled for case in cases) else nullcontext():
        for trial in trials:
            trial.attempt(trial.compile)
        _build(trials)
        for trial in trials:
            trial.attempt(trial.judge)
    return [trial.failure for trial in trials if trial.failure]


def _build(trials):
    """A failure halves the batch, until it is one case's own."""
    requests = [request for trial in trials for request in trial.requests]
    if len(trials) == 1:
        trials[0].attempt(lambda: prepare(requests))
        return
    try:
        prepare(requests)
    except Exception:
        for trial in trials:
            trial.chosen.clear()
            trial.rng.seed(trial.way.seed)
        _build(trials[: len(trials) // 2])
        _build(trials[len(trials) // 2 :])


class _Retargeted:
    """Schedules for another GPU, and builds for the real one."""

    def __init__(self, device, target):
        self._device, self.target = device, replace(device.target, **TARGETS[target])

    def __getattr__(self, name):
        return getattr(self._device, name)


_retargeted = cache(_Retargeted)


class _Trial:
    def __init__(self, case, options, tally):
        self.case, self.options, self.tally = case, options, tally
        self.program, self.way = case.program, case.way
        self.requests, self.chosen, self.segments = [], [], []
        self.failure, self.over = None, False
        self.rng = random.Random(self.way.seed)
        self._choose = chooser(self.way.schedules, self.rng, self.chosen)

    def attempt(self, step):
        if self.over:
            return
        try:
            with mock.patch.object(pipeline, "CompiledSegment", self._segment):
                step()
        except Untraceable:
            self.over = True
            self.tally["cases that PyTorch cannot trace"] += 1
        except Exception as error:
            self.over, self.failure = True, Failure(self.case, error, tuple(self.chosen))

    def _segment(self, *arguments, **settings):
        segment = CompiledSegment(*arguments, **{**settings, "choose": self._choose})
        segment.device = _retargeted(segment.device, self.way.target)
        self.segments.append(segment)
        return segment

    def compile(self):
        if self.way.route == "torch.compile":
            return
        try:
            self.traced = _trace(self.program, self.way.dynamic, decompositions())
        except Exception:
            with _blaming_pytorch():
                _trace(self.program, self.way.dynamic, {})
            raise
        guarded = self.way.seed % 2 == 0
        fused = pipeline.fuse_graph(self.traced.graph, self.options, guarded, build=lambda requests: None)
        self.fused = fx.GraphModule(self.traced, fused.graph)
        self.requests = [_request(step) for step in fused.steps if isinstance(step, pipeline.FusedSegment)]

    def judge(self):
        function = self._compiled("fx_fuser") if self.way.route == "torch.compile" else torch.no_grad()(self.fused)
        for call in self.program.calls:
            arguments = self.program.arguments(call, DEVICE)
            if call and self.way.route == "make_fx" and not _guards_hold(self.traced, arguments):
                continue
            allowed = compare.intervals(self.program, call)
            try:
                self._compare(Outcome.of(function, arguments), call, allowed)
            except Exception:
                self._require_traceable(call, allowed)
                raise
            self.tally["calls"] += 1
            for name, x in allowed.items():
                kind = "unchecked" if x is None else "exact" if x.is_exact else "bounded"
                self.tally[f"{kind} results"] += name.startswith("result")
        self._count()

    def _compare(self, found, call, allowed):
        arguments = self.program.arguments(call, DEVICE)
        eager = Outcome.of(self.program.with_gradients(self.program.function(DEVICE)), arguments)
        compare.compare_types(found, eager)
        compare.compare_values(found, allowed)
        traced = [partial(self._foretold, call), partial(self._unfused, call)]
        if self.way.route == "make_fx" and self.program.mutates:
            # Functionalization leaves it to AOTAutograd to make the views of a changed input again.
            traced.insert(0, lambda: Outcome.of(self.traced, self.program.arguments(call, DEVICE)))
        compare.compare_layouts(found, eager, traced)

    def _foretold(self, call):
        """The rules by which tracing predicts strides do not always agree with eager."""
        arguments = self.program.arguments(call, DEVICE)
        with FakeTensorMode() as mode:
            function = self.program.with_gradients(self.program.function(DEVICE))
            return Outcome.of(function, [mode.from_tensor(x) for x in arguments])

    def _require_traceable(self, call, allowed):
        """Where PyTorch's own graph of the program fails, or is wrong in an exact value, no backend can be right."""
        with _blaming_pytorch():
            exact = {name: x if x is not None and x.is_exact else None for name, x in allowed.items()}
            compare.compare_values(self._unfused(call), exact)

    def _unfused(self, call):
        if self.way.route == "make_fx":
            function = torch.no_grad()(_trace(self.program, self.way.dynamic, {}))
        else:
            function = self._compiled("aot_eager")
        return Outcome.of(function, self.program.arguments(call, DEVICE))

    def _compiled(self, backend):
        options = {"options": {"compiler": self.options.compiler}} if backend == "fx_fuser" else {}
        function = torch.compile(self.program.function(DEVICE), backend=backend, dynamic=self.way.dynamic, **options)
        return self.program.with_gradients(function)

    def _count(self):
        for segment in self.segments:
            if segment.failure:
                raise segment.failure
            for launch in (launch for variant in segment.variants for launch in variant.program.launches):
                assert launch.kernel.shared_bytes <= segment.device.target.shared_bytes, "too much shared memory"
                self.tally["kernels"] += 1
        for schedule in self.chosen:
            self.tally[f"{schedule.scheduler} schedules"] += 1
            for flag in ("cluster", "staged", "backwards", "tensor_cores", "prologues"):
                self.tally[f"schedules with {flag}"] += bool(getattr(schedule, flag))
            self.tally["schedules fed by TMA"] += schedule.feed is Feed.TMA
            self.tally["schedules with peel"] += schedule.tilings[-1].peel is not None


@contextmanager
def _blaming_pytorch():
    try:
        yield
    except Exception as error:
        raise Untraceable from error


def _trace(program, dynamic, table):
    """The graph that AOTAutograd would make of forward and backward together, in a fraction of its time."""

    def graph_of(function, arguments):
        with enable_python_dispatcher():
            return make_fx(lambda *xs: function(*xs), table, "symbolic" if dynamic else "fake")(*arguments)

    arguments = program.arguments(0, DEVICE)
    function = program.with_gradients(program.function(DEVICE))
    if program.mutates:
        function = torch.func.functionalize(function)
    traced = graph_of(function, arguments)
    if program.cotangents and any(map(written_by, traced.graph.nodes)):  # some backward formulas work in place
        traced = graph_of(torch.func.functionalize(traced), [x.detach() for x in arguments])
    traced.graph.eliminate_dead_code()
    return traced


def _guards_hold(traced, arguments):
    examples = [node.meta["val"] for node in traced.graph.find_nodes(op="placeholder")]
    shapes = examples[0].fake_mode.shape_env
    # A symbol that tracing replaced by a number, or by a formula of others, can lose its guard.
    pairs = (pair for x, y in zip(examples, arguments, strict=True) for pair in zip(x.shape, y.shape, strict=True))
    sizes = [(sympy.sympify(expression(formula)), size) for formula, size in pairs]
    values = {formula: size for formula, size in sizes if formula.is_Symbol}
    kept = all((found := formula.subs(values)) == size or found.free_symbols for formula, size in sizes)
    try:
        return kept and shapes.evaluate_guards_for_args(examples, arguments, ignore_static=False)
    except ZeroDivisionError:  # a guard may divide by a size that a later one keeps from being zero
        return False


def _request(step):
    """The variant that the first call will ask for."""
    segment, examples = step.compiled, [argument.meta["val"] for argument in step.conversion.arguments]
    sizes = {symbol: _hint(args.read_size(source, examples)) for symbol, source in segment.sources.items()}
    tensors = {node.position: examples[node.position] for node in args.tensor_inputs(segment.fusion)}
    misaligned = (place for place, x in tensors.items() if _hint(x.storage_offset()) * x.itemsize % VECTOR_BYTES)
    return segment, sizes, frozenset(misaligned)


def _hint(size):
    return size if isinstance(size, int) else int(size.node.hint)
