"""A small program for each way of scheduling, shared by the goldens and the numerical tests."""

import torch
import torch.nn.functional as F


def bias_gelu(x, bias):
    return F.gelu(x + bias)


def affine(x, scale, shift):
    return (x * scale + shift).relu()


def rope(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat((-high, low), -1) * sin


def cat_and_pad(a, b):
    return F.pad(torch.cat((a.relu(), b * 2), -1), (0, 16))


def add_transposed(a, b):
    return a + b.t()


def embedding_sum(ids, table, places):
    return F.embedding(ids, table) + places


def accumulate(table, ids, rows):
    return table.index_add(0, ids, rows)


def squared_error(a, b):
    return (a.float() - b.float()).square().mean()


def column_sums(x):
    return x.sum(0)


def best(x):
    return x.argmax(-1)


def rms_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def layer_norm(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias)


def norm_in_blocks(x, weight):
    blocks = rms_norm(x, weight).float().unflatten(-1, (-1, 40))
    scale = blocks.abs().amax(-1, keepdim=True)
    return blocks / scale, scale, x.float().square().mean(-1)


def crossed_norm(x, turned):
    return F.layer_norm(x + turned.mT, x.shape[-1:])


def softmax(x):
    return x.softmax(-1)


def turned_softmax(x):
    return x.softmax(-1).mT.contiguous()


def column_softmax(x):
    return x.softmax(0)


def norm_backward(grad, x, rstd):
    grad, normal = grad.float(), x.float() * rstd
    grad_x = (grad - normal * (grad * normal).mean(-1, keepdim=True)) * rstd
    return grad_x.to(x.dtype), (grad * normal).sum(0)


def adaptive_norm_backward(grad, x, rstd):
    grad, normal = grad.float(), x.float() * rstd
    grad_x = (grad - normal * (grad * normal).mean(-1, keepdim=True)) * rstd
    return grad_x.to(x.dtype), (grad * normal).sum(1), grad.sum(1)


def soft_cross_entropy(logits, teacher):
    return (logits.float().log_softmax(-1) * teacher.float().softmax(-1)).sum()


def columns_and_total(x):
    return x.sum(0), x.amax(), x.square().sum()


def maxima(x):
    negative = -x.abs() - 1
    return negative.amax(0), negative.amax(1)


def running_total(x):
    return x.cumsum(-1)


def running_mean(x):
    return x.cumsum(1) / torch.arange(1, x.shape[1] + 1, device=x.device)[:, None]


def router(scores):
    shares, experts = scores.softmax(-1).topk(8)
    return shares / shares.sum(-1, keepdim=True), experts


def likeliest(logits):
    best, tokens = logits.topk(50)
    return best.softmax(-1), tokens


def in_order(x):
    return tuple(x.sort(stable=True))
