"""One entry through `torch.compile`, forward and backward. Its samples share a graph, so they share a build."""

from functools import cache, partial

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fx_fuser.passes.convert.converter import NO_RULE
from fx_fuser.passes.graph.library import is_library_call
from fx_fuser.report.describe import computes
from tests.opinfo import judge
from tests.opinfo.exclusions import NOT_COMPARED, NOT_RUN
from tests.opinfo.oracle import settled
from tests.opinfo.outcome import Outcome
from tests.opinfo.samples import ENTRIES, draw, summary
from tests.support.watching import Watch, tensors


def check(name, settings):
    outcome = Outcome(name)
    if name in NOT_RUN:
        return outcome
    entry, device = ENTRIES[name], "cuda" if torch.cuda.is_available() else "cpu"
    expected = []
    for sample in draw(entry, device, settings):
        before = _generator_state(device)
        try:
            with settled(entry):
                values = _run(_caller(entry), [sample])[0]
        except Exception:
            outcome.refused_by_eager += 1
            continue
        expected.append((sample, values, not torch.equal(before, _generator_state(device))))
    if expected:
        _check_together(entry, expected, settings, outcome)
    return outcome


def _check_together(entry, expected, settings, outcome):
    samples, watch = [sample for sample, _, _ in expected], Watch()
    try:
        actual = _run(_compiled(entry, watch, settings), samples)
    except Exception as error:
        if len(expected) > 1:
            for one in expected:
                _check_together(entry, [one], settings, outcome)
        elif not watch.captures or _fails_without_us(entry, samples, settings):
            outcome.untraceable += 1
        else:
            outcome.failures.append(f"{_describe(samples[0])}: {type(error).__name__}: {str(error)[:400]}")
        return
    outcome.samples += len(samples)
    outcome.kernels += len(watch.launches)
    outcome.library_calls |= any(map(is_library_call, watch.unfused))
    _note_fallbacks(watch, outcome)
    for (sample, want, is_random), got in zip(expected, actual, strict=True):
        outcome.random += is_random
        by_value = not is_random and entry.full_name not in NOT_COMPARED
        if difference := _difference(entry, sample, got, want, by_value):
            outcome.failures.append(f"{_describe(sample)}: {difference}")


def _note_fallbacks(watch, outcome):
    for graph in watch.graphs:
        for node in graph.steps:
            is_call = isinstance(node, torch.fx.Node) and node.op == "call_function"
            if is_call and computes(node) and not is_library_call(node.target):
                name = getattr(node.target, "overloadpacket", node.target).__name__
                reason = graph.refusals.get(node, "it writes to a tensor that has other views")
                outcome.fallbacks[name] = sorted({*outcome.fallbacks.get(name, ()), reason})
                outcome.lacks_rule |= graph is watch.graphs[0] and reason == NO_RULE


def _difference(entry, sample, got, want, by_value):
    @cache
    def in_float64():
        try:
            return _run(_caller(entry), [sample], widen=True)[0]
        except RuntimeError:
            return {}

    for name in sorted(got.keys() | want.keys()):
        # AOTAutograd gives zeros where eager gives no gradient.
        if name.startswith("gradient") and want.get(name) is None and (got.get(name) is None or not got[name].any()):
            continue
        difference = judge.difference_in_kind(got.get(name), want.get(name))
        if not difference and by_value and torch.is_tensor(want[name]):
            difference = judge.difference_in_value(got[name], want[name], partial(lambda n: in_float64().get(n), name))
        if not difference and name.startswith("result") and _strides(got[name]) != _strides(want[name]):
            difference = _difference_from_traced(entry, sample, name, got[name])
        if difference:
            return f"{name}: {difference}"
    return None


def _strides(x):
    if not torch.is_tensor(x) or x.layout != torch.strided or not x.numel():
        return None
    return [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]


def _difference_from_traced(entry, sample, name, got):
    """Where PyTorch's tracing foretells other strides than eager gives, a backend can only follow the tracing."""
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        calls = tree_map_only(torch.Tensor, mode.from_tensor, [sample.arguments])
        with enable_python_dispatcher():
            traced = _named("result", tree_leaves(_caller(entry)(calls)))[name]
    return None if _strides(got) == _strides(traced) else f"strides {got.stride()} instead of {traced.stride()}"


def _named(kind, values):
    return {f"{kind} {place}": value for place, value in enumerate(values)}


def _caller(entry):
    op = entry.op

    def call_each(calls):
        return [op(*positional, **keywords) for positional, keywords in calls]

    return call_each


def _compiled(entry, backend, settings):
    torch.compiler.reset()
    return torch.compile(_caller(entry), backend=backend, fullgraph=True, dynamic=settings.dynamic)


def _fails_without_us(entry, samples, settings):
    try:
        _run(_compiled(entry, "aot_eager", settings), samples)
    except Exception:
        return True
    return False


def _run(call_each, samples, widen=False):
    """For each sample, its results, its inputs after the call and their gradients, by name."""
    calls = [sample.fresh(widen) for sample in samples]
    results = call_each(calls)
    roots = [x for sample, result in zip(samples, results, strict=True) for x in _roots(sample, result)]
    if roots:
        torch.autograd.backward(roots, [_cotangent(root) for root in roots])
    return [
        _named("result", tree_leaves(result))
        | _named("input", tensors(call))
        | _named("gradient", [x.grad for x in tensors(call) if x.requires_grad])
        for call, result in zip(calls, results, strict=True)
    ]


def _roots(sample, result):
    return [x for x in tensors(result) if sample.differentiable and x.requires_grad and x.layout == torch.strided]


def _cotangent(root):
    """The same numbers in every dtype."""
    numbers = torch.randn(2, *root.shape, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    return (torch.complex(*numbers) if root.is_complex() else numbers[0]).to(root.device, root.dtype)


def _generator_state(device):
    return torch.cuda.get_rng_state() if device == "cuda" else torch.get_rng_state()


def _describe(sample):
    return f"{sample.label} {summary(sample)[:200]}"
