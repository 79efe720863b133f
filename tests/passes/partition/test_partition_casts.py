import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fx_fuser.passes.partition import Segment, partition

aten = torch.ops.aten


def casts_by_segment(fn, dtype):
    matrices = [torch.empty(256, 256, dtype=dtype) for _ in range(12)]
    gm = make_fx(fn, tracing_mode="fake")(torch.empty(256, 256, dtype=torch.float16), matrices)
    steps = partition(gm.graph, lambda node: node.target is not aten.mm.default)
    segments = [step for step in steps if isinstance(step, Segment)]
    return [sum(output.target is aten._to_copy.default for output in segment.outputs) for segment in segments]


def forward(x, weights):
    casts = []
    for weight in weights:
        casts.append(weight.half())
        x = (x @ casts[-1]).relu()
    return x, casts


def test_saved_casts_of_parameters_are_made_at_the_start():
    assert casts_by_segment(forward, torch.float32) == [12] + [0] * 12


def test_casts_that_can_be_freed_are_not():
    assert max(casts_by_segment(lambda *inputs: forward(*inputs)[0], torch.float32)) < 12


def test_casts_of_gradients_are_made_at_the_end():
    def backward(x, saved):
        gradients = []
        for activation in saved:
            gradients.append((activation @ x).float())
            x = x.sin()
        return gradients

    assert casts_by_segment(backward, torch.float16)[-1] == 12
