"""Runs a function through AOTAutograd, the converter and the IR's evaluator."""

from dataclasses import replace

import torch
from torch import fx
from torch._functorch.aot_autograd import aot_function
from torch._functorch.partitioners import min_cut_rematerialization_partition

from fx_fuser.ir.evaluator import evaluate
from fx_fuser.ir.layout import contiguous_strides
from fx_fuser.passes.convert import Converter, is_view
from fx_fuser.passes.decompose import decompositions


class Evaluated:
    """A compiler that makes one segment of each run of fusible nodes, and keeps what it saw."""

    def __init__(self, device, exact_math=False):
        self.device, self.exact_math = device, exact_math
        self.graphs, self.conversions, self.refusals = [], [], {}

    def compile(self, fn, dynamic=False):
        return aot_function(
            fn,
            self,
            decompositions=decompositions(),
            partition_fn=min_cut_rematerialization_partition,
            keep_inference_input_mutations=True,
            dynamic=dynamic,
        )

    def __call__(self, gm, example_inputs):
        converter = Converter(gm.graph, exact_math=self.exact_math, device_type=self.device)
        steps = []
        for node in gm.graph.nodes:
            is_scalar = isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)
            if node.op != "call_function" or is_scalar:
                steps.append(node)
            elif reason := converter.refusal(node):
                self.refusals[str(node.target)] = reason
                steps.append(node)
            elif steps and isinstance(steps[-1], list):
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
        return replace(conversion, fusion=replace(fusion, outputs=stores + fusion.outputs[len(stores) :])), outputs
