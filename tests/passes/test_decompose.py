"""The decomposed norms give eager's values, dtypes and strides, and let backward save little."""

import pytest
import torch
import torch.nn.functional as F
from torch._functorch import partitioners

from fx_fuser.passes.convert import rule_targets
from fx_fuser.passes.decompose import decompositions
from fx_fuser.passes.graph.library import is_library_call
from tests.support.converting import Evaluated, assert_like_eager, observe

aten = torch.ops.aten

# Each takes an image, a weight, a bias, a running mean and a running variance.
NORMS = {
    "layer": lambda x, w, b, mean, var: F.layer_norm(x.transpose(1, 3), (6,), w, b),
    "rms": lambda x, w, b, mean, var: F.rms_norm(x.transpose(1, 3), (6,), w) + b,
    "group": lambda x, w, b, mean, var: F.group_norm(x, 2, w, b),
    "instance": lambda x, w, b, mean, var: F.instance_norm(x, mean, var, w, b),
    "batch": lambda x, w, b, mean, var: F.batch_norm(x, mean, var, w, b, training=True),
    "batch_without_statistics": lambda x, w, b, mean, var: F.batch_norm(x, None, None, w, b, training=True),
    "batch_in_evaluation": lambda x, w, b, mean, var: F.batch_norm(x, mean, var, w, b),
}


def norm_arguments(device, dtype):
    x = torch.randn(3, 6, 4, 5, device=device) * 2 + 1
    weight, bias, mean, var = torch.rand(4, 6, device=device).add(0.5).to(dtype)
    return [*(t.to(dtype).clone().requires_grad_() for t in (x, weight, bias)), mean.clone(), var.clone()]


@pytest.mark.parametrize("name", NORMS)
def test_norms_match_eager(name, device):
    assert_like_eager(NORMS[name], norm_arguments(device, torch.float32), device, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["layer", "group", "batch"])
def test_narrow_norms_stay_near_the_exact_answer(name, device):
    arguments = norm_arguments(device, torch.bfloat16)
    actual = observe(Evaluated(device).compile(NORMS[name]), arguments)
    exact = observe(NORMS[name], [x.detach().double().requires_grad_(x.requires_grad) for x in arguments])
    for got, wanted in zip(actual, exact, strict=True):
        assert got.dtype == torch.bfloat16
        assert (got.double() - wanted).norm() < 2**-7 * wanted.norm()


@pytest.mark.parametrize("name", ["layer", "group", "batch"])
def test_norms_keep_eagers_layout(name, device):
    x, *rest = (t.detach() for t in norm_arguments(device, torch.float32))
    x = x.contiguous(memory_format=torch.channels_last)
    assert Evaluated(device).compile(NORMS[name])(x, *rest).stride() == NORMS[name](x, *rest).stride()


def test_cross_entropy_saves_its_narrow_logits_and_uses_the_fast_exponential(device, monkeypatch):
    op_types = partitioners.get_default_op_list()
    op_types.fusible_ops.update(target.overloadpacket for target in rule_targets())
    monkeypatch.setattr(partitioners, "get_default_op_list", lambda: op_types)
    compiler = Evaluated(device)
    logits = torch.randn(8, 64, device=device).bfloat16().requires_grad_()
    compiler.through_dynamo(lambda x, t: F.cross_entropy(x.float(), t))(logits, torch.arange(8, device=device))
    saved = [node.meta["val"] for node in compiler.graphs[0].graph.output_node().args[0]]
    assert [x.dtype for x in saved if x.numel() == logits.numel()] == [torch.bfloat16]
    assert "fast_exp" in compiler.op_names() and "exp" not in compiler.op_names()


def test_library_calls_stay_whole():
    calls = [aten.mm, aten.addmm, aten.baddbmm, aten.convolution_backward, aten._scaled_dot_product_flash_attention]
    assert all(is_library_call(packet.default) for packet in calls)
    assert not any(map(is_library_call, [aten.median.dim, aten.add.Tensor, *decompositions()]))
