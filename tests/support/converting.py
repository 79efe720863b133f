"""Runs a function through AOTAutograd, the converter and the IR's evaluator."""

from dataclasses import replace

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import aot_function
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils._pytree import tree_leaves, tree_map_only

from fx_fuser.ir.layout import contiguous_strides
from fx_fuser.ir.tensor.evaluator import evaluate
from fx_fuser.ir.tensor.nodes import Elementwise
from fx_fuser.ir.tensor.verifier import verify
from fx_fuser.passes.convert import Converter, is_view
from fx_fuser.passes.decompose import decompositions


class Evaluated:
    """A compiler that makes one segment of each run of fusible nodes, and keeps what it saw."""

    def __init__(self, device, exact_math=False):
        self.device, self.exact_math = device, exact_math
        self.graphs, self.conversions, self.refusals = [], [], {}
        self._options = {
            "fw_compiler": self,
            "decompositions": decompositions(),
            "partition_fn": min_cut_rematerialization_partition,
            "keep_inference_input_mutations": True,
        }

    def compile(self, fn, dynamic=False):
        return aot_function(fn, dynamic=dynamic, **self._options)

    def through_dynamo(self, fn, dynamic=False):
        return torch.compile(fn, backend=aot_autograd(**self._options), dynamic=dynamic, fullgraph=True)

    def nodes(self, kind):
        return [node for conversion in self.conversions for node in conversion.fusion.nodes if isinstance(node, kind)]

    def op_names(self):
        return {node.op.name for node in self.nodes(Elementwise)}

    def __call__(self, gm, example_inputs):
        converter = Converter(gm.graph, exact_math=self.exact_math, device_type=self.device)
        steps = []
        for node in gm.graph.nodes:
            is_scalar = isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)
            in_segment = bool(steps) and isinstance(steps[-1], list)
            if is_scalar and in_segment and set(steps[-1]).isdisjoint(node.all_input_nodes):
                steps.insert(-1, node)
            elif node.op != "call_function" or is_scalar:
                steps.append(node)
            elif reason := converter.refusal(node):
                self.refusals[str(node.target)] = reason
                steps.append(node)
            elif in_segment:
                steps[-1].append(node)
            else:
                steps.append([node])
        plan = [self._convert(converter, step) if isinstance(step, list) else step for step in steps]
        self.graphs.append(gm)

        def run(arguments):
            interpreter = fx.Interpreter(gm)
            interpreter.args_iter, values = iter(arguments), interpreter.env
            for step in plan:
                if isinstance(step, fx.Node):
                    values[step] = interpreter.run_node(step)
                else:
                    conversion, outputs = step
                    results = evaluate(conversion.fusion, [values[x] for x in conversion.arguments], self.device)
                    values.update(zip(outputs, results, strict=False))
            return values[plan[-1]]

        run._boxed_call = True
        return run

    def _convert(self, converter, nodes):
        members = set(nodes)
        outputs = [node for node in nodes if not members.issuperset(node.users)]
        conversion = converter.convert(nodes, outputs)
        self.conversions.append(conversion)
        # A view that repeats elements cannot be written with its own strides.
        fusion = conversion.fusion
        stores = tuple(
            replace(out, strides=contiguous_strides(out.value.shape)) if is_view(node) else out
            for node, out in zip(outputs, fusion.outputs, strict=False)
        )
        fusion = replace(fusion, outputs=stores + fusion.outputs[len(stores) :])
        verify(fusion)
        return replace(conversion, fusion=fusion), outputs


def observe(fn, arguments):
    """All that a caller can see: the results, the gradients, and the arguments afterwards."""
    arguments = tree_map_only(torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), arguments)
    results = [x for x in tree_leaves(fn(*arguments)) if isinstance(x, torch.Tensor)]
    tensors = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
    differentiable = [x for x in results if x.requires_grad]
    if differentiable:
        generator = torch.Generator().manual_seed(1)
        seeds = [torch.randn(x.shape, generator=generator).to(x) for x in differentiable]
        results += torch.autograd.grad(differentiable, [x for x in tensors if x.requires_grad], seeds)
    return results + tensors


def assert_like_eager(fn, arguments, device, dynamic=False, **tolerances):
    """`fn` converts whole and agrees with eager. Returns the compiler, for a look at what it made."""
    compiler = Evaluated(device)
    actual = observe(compiler.compile(fn, dynamic), arguments)
    assert compiler.refusals == {}
    torch.testing.assert_close(actual, observe(fn, arguments), equal_nan=True, **tolerances)
    return compiler
