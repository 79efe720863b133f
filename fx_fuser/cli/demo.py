"""`fx-fuser demo`: one transformer block, fused, checked against eager and shown."""

import copy
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional

from fx_fuser.backend import backend
from fx_fuser.compat.internals import backend_failure
from fx_fuser.errors import FuserError
from fx_fuser.options import is_emulating
from fx_fuser.report import explain
from fx_fuser.report.timing import median_microseconds

_GPU_SHAPE = (8, 1024, 1024)  # batch, sequence, width
_EMULATED_SHAPE = (1, 16, 128)  # few rows, since larger matmuls this small would all be the library's
_HEAD = 64


class Block(nn.Module):
    """A Llama-style layer: RMSNorm, attention with rotary positions, RMSNorm, SwiGLU."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_scale = nn.Parameter(torch.ones(width))
        self.mlp_scale = nn.Parameter(torch.ones(width))
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.gate_up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(2 * width, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = self.qkv(rms_norm(x, self.attention_scale)).unflatten(-1, (3, -1, _HEAD)).unbind(2)
        q, k, v = (heads.transpose(1, 2) for heads in (rotate(q, cos, sin), rotate(k, cos, sin), v))
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(rms_norm(x, self.mlp_scale)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


def rms_norm(x: Tensor, scale: Tensor) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    normalized = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)
    return scale * normalized.to(x.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def demo(html: Path | None = None) -> int:
    """Returns the exit status, which is 1 if a result is wrong."""
    on_gpu = torch.cuda.is_available() and not is_emulating()
    if html and not html.parent.is_dir():
        raise FuserError(f"cannot write {html}: there is no folder {html.parent}")
    try:
        with patch.dict(os.environ, FX_FUSER_STRICT="1", FX_FUSER_EMULATE=str(int(not on_gpu))):
            return _run(on_gpu, html)
    except RuntimeError as error:
        if isinstance(cause := backend_failure(error), FuserError):
            raise cause from None
        raise


def _run(on_gpu: bool, html: Path | None) -> int:
    shape = _GPU_SHAPE if on_gpu else _EMULATED_SHAPE
    place = torch.cuda.get_device_name() if on_gpu else "the emulator, which runs the generated CUDA on the CPU"
    print(f"Fusing a transformer block, forward and backward, for a bfloat16 input of {list(shape)},\non {place}.\n")
    block, inputs = _example(shape, "cuda" if on_gpu else "cpu")

    report = explain(block, *inputs)
    shown = min(
        report.kernels, key=lambda kernel: ("mm" not in kernel.ops, "silu" not in kernel.ops, len(kernel.source))
    )
    print(f"One of the kernels:\n\n{shown.source}\n{report}\n")
    if html:
        try:
            report.html(html)
        except OSError as error:
            raise FuserError(f"cannot write {html}: {error.strerror}") from error
        print(f"Wrote {html}, with the CUDA of every kernel.\n")

    seed = torch.randn_like(inputs[0])
    eager = partial(_step, block, block, inputs, seed)
    fused = partial(_step, torch.compile(block, backend=backend), block, inputs, seed)
    wide = copy.deepcopy(block).float()
    reference = _step(wide, wide, [x.detach().float().requires_grad_(x.requires_grad) for x in inputs], seed.float())
    ours, theirs = _error(fused(), reference), _error(eager(), reference)
    is_right = ours <= 1.5 * theirs
    print(f"The output and {len(reference) - 1} gradients {'match' if is_right else 'DO NOT MATCH'} eager's.")
    print(f"Largest relative error against float32: {ours:.2e} fused, {theirs:.2e} eager.")
    if on_gpu:
        ours, theirs = median_microseconds(fused), median_microseconds(eager)
        print(f"Forward and backward: {ours:.0f} us fused, {theirs:.0f} us eager ({theirs / ours:.2f}x).")
    return int(not is_right)


def _example(shape: tuple[int, int, int], device: str) -> tuple[Block, list[Tensor]]:
    torch.manual_seed(0)
    _, length, width = shape
    angles = torch.outer(torch.arange(length), 1e4 ** -torch.linspace(0, 1, _HEAD // 2)).repeat(1, 2)[:, None]
    x, cos, sin = (x.to(device, torch.bfloat16) for x in (torch.randn(shape), angles.cos(), angles.sin()))
    return Block(width).to(device, torch.bfloat16), [x.requires_grad_(), cos, sin]


def _step(forward: Callable[..., Tensor], block: Block, inputs: Sequence[Tensor], seed: Tensor) -> list[Tensor]:
    output = forward(*inputs)
    return [output.detach(), *torch.autograd.grad(output, [inputs[0], *block.parameters()], seed)]


def _error(results: Sequence[Tensor], reference: Sequence[Tensor]) -> float:
    """The largest relative L2 distance, or NaN if there is one."""
    distances = [(got.float() - exact).norm() / exact.norm() for got, exact in zip(results, reference, strict=True)]
    return float(torch.stack(distances).max())
