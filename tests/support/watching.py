"""Running programs under the real backend while noting what it did, and comparing them with eager."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from fx_fuser.backend import compile_module
from fx_fuser.codegen.library import LibraryLaunch
from fx_fuser.frontend.graph import FusedSegment
from fx_fuser.options import Options
from fx_fuser.passes.graph.library import is_library_call
from fx_fuser.report.describe import computes
from tests.support.tolerances import TOLERANCE

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Watch:
    """The backend, keeping every graph that it compiles."""

    def __init__(self, **options):
        self.options = Options(**options)
        self.graphs = []
        self.captures = 0  # how many graphs Dynamo handed over

    def __call__(self, gm, example_inputs):
        self.captures += 1
        return compile_module(gm, example_inputs, self.options, lambda role, fused: self.graphs.append(fused))

    def compile(self, fn, **settings):
        return torch.compile(fn, backend=self, **settings)

    @property
    def segments(self):
        steps = (step for graph in self.graphs for step in graph.steps)
        return list(dict.fromkeys(step.compiled for step in steps if isinstance(step, FusedSegment)))

    @property
    def launches(self):
        variants = (variant for segment in self.segments for variant in segment.variants)
        return [launch for variant in variants for launch in variant.program.launches]

    @property
    def library_calls(self):
        """Those that a variant of a segment chose."""
        steps = (step for segment in self.segments for variant in segment.variants for step in variant.program.steps)
        return [step for step in steps if isinstance(step, LibraryLaunch)]

    @property
    def unfused(self):
        """The ops that compute outside generated kernels, library calls included."""
        nodes = (step for graph in self.graphs for step in graph.steps if isinstance(step, fx.Node))
        return [node.target for node in nodes if node.op == "call_function" and computes(node)]

    @property
    def fallbacks(self):
        names = (getattr(op, "overloadpacket", op).__name__ for op in self.unfused if not is_library_call(op))
        return set(names)

    def assert_fused(self, fallbacks=()):
        assert self.launches, "no kernel was generated"
        assert self.fallbacks == set(fallbacks), f"left to ATen: {self.fallbacks}"


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def assert_close(got, want):
    """The absolute tolerance shrinks with the values, so that small results are held to it too."""
    for actual, expected in zip(tensors(got), tensors(want), strict=True):
        dtype = expected.dtype.to_real()
        rtol = TOLERANCE[dtype].program if dtype in TOLERANCE else 0
        torch.testing.assert_close(actual, expected, rtol=rtol, atol=rtol and rtol * _scale(expected), equal_nan=True)


def _scale(values):
    finite = values.detach()[values.isfinite()].abs().double()
    return min(1.0, max(1e-3, float(finite.square().mean().sqrt()))) if finite.numel() else 1.0


def observe(fn, arguments):
    """All that a caller can see after one call: results, inputs and gradients, then layout and aliasing."""
    inputs, outputs = tensors(arguments), tensors(fn(*arguments))
    parameters = list(fn.parameters()) if isinstance(fn, torch.nn.Module) else []
    leaves, roots = ([t for t in group if t.requires_grad] for group in (inputs + parameters, outputs))
    torch.manual_seed(1)
    seeds = [torch.randn(t.shape, dtype=t.dtype, device=t.device) for t in roots]
    gradients = tensors(torch.autograd.grad(roots, leaves, seeds, allow_unused=True)) if roots else []
    storages = [t.untyped_storage().data_ptr() for t in inputs + outputs if t.numel()]
    strides = [[s for s, n in zip(t.stride(), t.shape, strict=True) if n > 1] for t in outputs if t.numel()]
    values = [t.detach().clone() for t in outputs + inputs + gradients]
    return values, {"strides": strides, "aliases": [storages.index(s) for s in storages]}


def assert_like_eager(build, **settings):
    """`build()` gives a function and the arguments of each call. It runs once for eager and once for the backend."""
    watch, runs = Watch(), []
    for wrap in (lambda fn: fn, lambda fn: watch.compile(fn, **settings)):
        torch.manual_seed(0)
        fn, calls = build()
        fn = wrap(fn)
        runs.append([observe(fn, arguments) for arguments in calls])
    for (expected, expected_layout), (actual, layout) in zip(*runs, strict=True):
        assert_close(actual, expected)
        assert layout == expected_layout
    return watch


def run_python(*arguments, timeout=600):
    """Run Python in the root of the checkout."""
    root = Path(__file__).parents[2]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(root), *sys.path])}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, timeout=timeout)
