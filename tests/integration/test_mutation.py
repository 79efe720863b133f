"""State that is updated in place."""

import copy

import pytest
import torch
from torch import nn

from tests.support.watching import assert_close, assert_like_eager

OPTIMIZERS = {
    "adamw": lambda parameters: torch.optim.AdamW(parameters, lr=0.01, foreach=True),
    "adam_by_tensor": lambda parameters: torch.optim.Adam(parameters, lr=0.01, amsgrad=True, foreach=False),
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9, nesterov=True, foreach=True),
}


def temporaries(watch):
    parts = (body.part for launch in watch.launches for body in launch.bodies)
    return [buffer for part in parts for buffer in part.writes if buffer.role != "in"]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_steps_in_place(name, device, watch):
    def train(wrap):
        torch.manual_seed(0)
        parameters = [nn.Parameter(torch.randn(shape, device=device)) for shape in ((33, 16), (16,), (5, 3, 7))]
        optimizer = OPTIMIZERS[name](parameters)
        addresses, compiled = [p.data_ptr() for p in parameters], wrap(optimizer.step)
        for step in (optimizer.step, compiled, compiled, compiled):
            for parameter in parameters:
                parameter.grad = torch.randn_like(parameter)
            step()
        assert addresses == [p.data_ptr() for p in parameters]
        return parameters, [[value.to(device) for value in optimizer.state[p].values()] for p in parameters]

    assert_close(train(watch.compile), train(lambda step: step))
    watch.assert_fused()
    assert all(buffer.span == 1 for buffer in temporaries(watch)), "a parameter or its state is copied"


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_batch_norm_updates_its_statistics_in_place(layout, device, watch):
    reference = nn.BatchNorm2d(6).to(device)
    model = copy.deepcopy(reference)
    compiled, buffers = watch.compile(model), list(model.buffers())
    for training in (True, True, False):
        x = (torch.randn(4, 6, 5, 7, device=device) * 3 + 1).to(memory_format=layout)
        assert_close(compiled.train(training)(x), reference.train(training)(x))
        assert_close(buffers, list(reference.buffers()))
    watch.assert_fused()


def test_writes_through_views(device):
    def fn(x, y):
        x[:, 1::2].mul_(y[:, ::2])
        x.t()[0].zero_()
        return x.sum(0)

    assert_like_eager(lambda: (fn, [tuple(torch.randn(2, 9, 8, device=device).clone().unbind())])).assert_fused()


def test_inputs_that_overlap_when_traced(device):
    def build():
        pool = torch.randn(20, device=device)
        return lambda a, b: a.add_(1) * b, [(pool[:12], pool[8:])]

    assert assert_like_eager(build).launches


@pytest.mark.parametrize("requires_grad", [False, True])
def test_inputs_that_overlap_only_later(device, watch, requires_grad):
    def fn(a, b):
        return a.add_(1) + b

    def outcome(f):
        leaf = torch.arange(20.0, device=device, requires_grad=requires_grad)
        f(leaf[:12].clone(), leaf[8:].clone())
        pool = leaf * 1
        result = f(pool[:12], pool[8:])
        return result, pool, torch.autograd.grad(result.square().sum(), leaf) if requires_grad else ()

    assert_close(outcome(watch.compile(fn)), outcome(fn))
    assert watch.launches and watch.captures == 1


def test_a_write_on_aten_does_not_run_finished_readers_again(device):
    def fn(table, rows, weight):
        total = table[rows].sum(0) + table.view(torch.complex64).abs().sum()
        rows += 100
        result = (rows[:2] + total) @ weight
        table.mul_(2)
        return result

    def build():
        table, weight = torch.randn(40, 2, device=device), torch.randn(2, 2, device=device)
        return fn, [(table, torch.arange(40, device=device), weight)]

    assert assert_like_eager(build).launches
