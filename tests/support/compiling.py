"""From a PyTorch function to its fusions and programs, at any size: nothing is allocated, built or run."""

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fx_fuser.codegen.overlap import Overlap
from fx_fuser.compile.fusion import compile_fusion
from fx_fuser.compile.link import guards_for, link
from fx_fuser.frontend.graph import op_name
from fx_fuser.ir.facts import Facts
from fx_fuser.passes.convert import Converter
from fx_fuser.passes.decompose import decompositions
from fx_fuser.passes.partition import Segment, partition
from fx_fuser.passes.partition.matmuls import with_leading_matmuls
from fx_fuser.passes.partition.mutations import write_in_place
from fx_fuser.schedule import default_schedule
from fx_fuser.target import Target

AMID_KERNELS = Overlap(releases=True)


def tensor(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def trace(fn, *args):
    with torch.fx.traceback.preserve_node_meta():
        gm = make_fx(torch.func.functionalize(fn), decompositions(), tracing_mode="fake")(*args)
    gm.graph.eliminate_dead_code()
    return gm.graph


def steps_of(fn, *args):
    """The converter, and the graph as segments and other nodes."""
    graph = trace(fn, *args)
    write_in_place(graph)
    converter = Converter(graph, exact_math=False, device_type="meta")

    def is_fusible(node):
        return converter.refusal(node) is None

    steps = partition(graph, is_fusible)
    return converter, with_leading_matmuls(
        steps, lambda x: x.op == "call_function" and converter.may_tile(x), is_fusible
    )


def program_of(fn, *args, target=None, overlap=AMID_KERNELS, choose=default_schedule):
    converter, steps = steps_of(fn, *args)
    (segment,) = (step for step in steps if isinstance(step, Segment))
    conversion = converter.convert(segment.nodes, segment.outputs)
    labels = {value: op_name(node) for value, node in conversion.origins.items()}
    return compile_fusion(conversion.fusion, target or Target(), Facts(), labels, choose=choose, overlap=overlap)


def executable_of(program):
    return link(program, guards_for(program.fusion, program.fusion, {}, (), ()))


def bodies_of(program):
    return [body for launch in program.launches for body in launch.bodies]
