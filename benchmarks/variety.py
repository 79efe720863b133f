"""The families of workloads.py at other shapes, dtypes and layouts, so that tuning cannot fit one table.

python yardstick.py --file variety.py
"""

import torch
import torch.nn.functional as F
from workloads import Workload, rms_norm, rotate

WORKLOADS = {}


def add(name, fn, *shapes, dtype=torch.bfloat16, grad=False, nhwc=False, **settings):
    """The first size of the first shape is the batch."""

    def builder(m):
        sizes = [[m.n(n) if n == shapes[0][0] else n for n in shape[:1]] + list(shape[1:]) for shape in shapes]
        tensors = [m.randn(*size, dtype=dtype) for size in sizes]
        tensors = [t.to(memory_format=torch.channels_last) if nhwc and t.dim() == 4 else t for t in tensors]
        return Workload(fn, tuple(t.requires_grad_(grad) for t in tensors), **settings)

    WORKLOADS[name] = builder


def layer_norm(x, w, b):
    return F.layer_norm(x, w.shape, w, b)


def batch_norm(x, w, b):
    return F.batch_norm(x, None, None, w, b, training=True).relu()


def interleaved_rope(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack((even * cos - odd * sin, even * sin + odd * cos), -1).flatten(-2)


def space_to_depth(x):
    return torch.cat((x[:, ::2, ::2], x[:, 1::2, ::2], x[:, ::2, 1::2], x[:, 1::2, 1::2]), -1)


def partial_rope(x, cos, sin):
    return torch.cat((rotate(x[..., :32], cos, sin), x[..., 32:]), -1)


def spelled_out_gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(0.7978845608 * (x + 0.044715 * x.pow(3.0))))


def norm_to_fp8_blocks(x, weight):
    blocks = rms_norm(x, weight).float().unflatten(-1, (-1, 128))
    scale = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-6) / 448
    return (blocks / scale).to(torch.float8_e4m3fn).flatten(-2), scale


def fp8_both_ways(x):
    narrow = (x.float() * 16).to(torch.float8_e4m3fn)
    return narrow, narrow.t().contiguous()


def focal_loss(x, target):
    p = x.sigmoid()
    miss = 1 - (p * target + (1 - p) * (1 - target))
    return (F.binary_cross_entropy_with_logits(x, target, reduction="none") * miss**2).mean()


F16, F32 = torch.float16, torch.float32
add("layer_norm_5120_train", layer_norm, (8192, 5120), (5120,), (5120,), dtype=F16, grad=True)
add("layer_norm_96_train", layer_norm, (200704, 96), (96,), (96,), dtype=F32, grad=True)
add("rms_norm_12288_train", rms_norm, (4096, 12288), (12288,), grad=True)
add("rms_norm_2560_train", rms_norm, (16384, 2560), (2560,), grad=True)
add("softmax_197", lambda x: x.softmax(-1), (256, 12, 197, 197))
add("softmax_2048_train", lambda x: (x * 0.1).softmax(-1), (16, 2048, 2048), grad=True)
add("softmax_50257", lambda x: x.float().log_softmax(-1), (1024, 50257))
add("softmax_few_rows", lambda x: x.softmax(-1), (32, 128256), dtype=F32)
add("softmax_over_channels", lambda x: x.softmax(1), (32, 150, 128, 128), dtype=F16)
add("batch_norm_nchw_train", batch_norm, (64, 128, 56, 56), (128,), (128,), dtype=F32, grad=True)
add("batch_norm_7x7_train", batch_norm, (256, 2048, 7, 7), (2048,), (2048,), grad=True)
add("group_norm_train", lambda x, w, b: F.group_norm(x, 32, w, b), (16, 640, 64, 64), (640,), (640,), grad=True)
add("middle_axis_mean", lambda x: x.mean(1), (256, 512, 768))
add("odd_column_sums", lambda x: x.sum(0), (50000, 1001), dtype=F32)
add("global_pool_nhwc", lambda x: x.mean((2, 3)), (256, 1024, 14, 14), nhwc=True)
add("row_argmax", lambda x: x.argmax(-1), (2048, 32000))
add("variance_of_all", lambda x: x.var(), (8192, 8192), dtype=F32)
add("odd_transpose", lambda x: x.transpose(1, 2).contiguous(), (512, 197, 768))
add("nchw_to_nhwc", lambda x: (x * 2).contiguous(memory_format=torch.channels_last), (64, 256, 56, 56), dtype=F32)
add("interleaved_rope", interleaved_rope, (16, 32, 1024, 128), (1024, 64), (1024, 64))
add("space_to_depth", space_to_depth, (128, 56, 56, 96))
add("pad_by_one", lambda x: F.pad(x.relu(), (1, 1, 1, 1)), (64, 256, 56, 56))
add("max_pool_train", lambda x: F.max_pool2d(x.relu(), 3, 2, 1), (64, 64, 112, 112), grad=True, nhwc=True)
add("upsample", lambda x: F.interpolate(x, scale_factor=2.0), (32, 256, 64, 64), dtype=F16)
add("row_cumsum", lambda x: x.cumsum(-1), (8192, 4096), dtype=F32)
add("geglu_train", lambda a, b: F.gelu(a) * b, (8192, 5000), (8192, 5000), dtype=F16, grad=True)
add("spelled_out_gelu_train", spelled_out_gelu, (16384, 3072), grad=True)
add("softplus", lambda x, bias: F.softplus(x + bias), (16384, 4096), (4096,))
add("partial_rope", partial_rope, (16, 32, 2048, 80), (2048, 32), (2048, 32))
add("rolled_windows", lambda x: x.roll((-3, -3), (1, 2)), (256, 56, 56, 96))
add("nhwc_to_nchw_14x14", lambda x: x.contiguous(), (256, 1024, 14, 14), nhwc=True)
add("bilinear", lambda x: F.interpolate(x, scale_factor=2.0, mode="bilinear"), (16, 256, 64, 64), dtype=F32)
add("softmax_8", lambda x: x.softmax(-1), (1 << 21, 8), dtype=F32)
add("cosine", lambda a, b: F.cosine_similarity(a, b, dim=-1), (65536, 768), (65536, 768))
add("column_sums_50257", lambda x: x.sum(0), (4096, 50257))
add("rms_norm_16384_train", rms_norm, (3072, 16384), (16384,), grad=True)
add("norm_to_fp8_blocks", norm_to_fp8_blocks, (16384, 7168), (7168,))
add("fp8_both_ways", fp8_both_ways, (16384, 4096))


def focal_loss_train(m):
    x, target = (m.randn(m.n(400000), 80, dtype=F32) for _ in range(2))
    return Workload(focal_loss, (x.requires_grad_(), target.sigmoid()))


WORKLOADS["focal_loss_train"] = focal_loss_train
