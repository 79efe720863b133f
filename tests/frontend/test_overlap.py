"""Which launches of a graph overlap. The emulator runs one kernel at a time, so these read the kernels' text."""

from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from tests.support.watching import Watch, assert_close


@torch.library.custom_op("overlap_test::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


@torch.library.custom_op("overlap_test::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


doubled.register_fake(torch.empty_like)


def through_library(x):
    return F.conv1d(x[None], x[:, None, :1], groups=len(x))[0]


class Handshake(NamedTuple):
    """How a kernel meets its neighbours."""

    loads_early: bool
    releases: bool


ALONE, FIRST = Handshake(False, False), Handshake(False, True)
MIDDLE, LAST = Handshake(True, True), Handshake(True, False)


def handshake(launch):
    source = launch.kernel.source
    before_wait, _ = source.split("_predecessor();", 1)
    return Handshake("&in" in before_wait or "copy_async" in before_wait, "await_" in source or "release_" in source)


def handshakes(fn, *arguments):
    """Those of the launches, in order. A segment that is called twice counts once."""
    watch, twins = Watch(), [x.clone() for x in arguments]
    got, want = watch.compile(fn, fullgraph=True)(*arguments), fn(*twins)
    if not want.is_meta:
        assert_close(got, want)
    return list(map(handshake, watch.launches))


@pytest.fixture
def x(device):
    return torch.randn(2, 128, device=device)


@pytest.fixture
def weights(device):
    return [torch.randn(128, 128, device=device) / 16 for _ in range(3)]


def test_the_first_kernel_waits_before_any_load_and_the_last_releases_nothing(x, weights):
    def fn(x, a, b, c):
        return F.linear(F.linear(F.linear(x, a), b), c)

    assert handshakes(fn, x, *weights) == [FIRST, MIDDLE, LAST]


def test_nothing_overlaps_a_custom_op(x, weights):
    def fn(x, a, b, c):
        return F.linear(F.linear(doubled(F.linear(x, a)), b), c)

    assert handshakes(fn, x, *weights) == [ALONE, FIRST, LAST]


def test_kernels_overlap_across_an_op_of_torch(x, weights):
    def fn(x, a, b):
        return F.linear(through_library(F.linear(x, a)), b).relu()

    assert handshakes(fn, x, *weights[:2]) == [FIRST, LAST]


def test_a_segment_with_two_calls_assumes_only_what_holds_at_both(x, weights):
    def fn(x, a, b):
        return through_library(F.linear(through_library(F.linear(through_library(x), a)), b))

    assert handshakes(fn, x, *weights[:2]) == [FIRST]


def test_a_weight_that_the_graph_makes_is_loaded_after_the_wait(x, weights):
    def fn(x, a, b):
        return F.linear(F.linear(x, a), doubled(b))

    assert not any(loads_early for loads_early, _ in handshakes(fn, x, *weights[:2]))


@pytest.mark.parametrize("write", [lambda w: w[:4].mul_(2), double_], ids=["kernel", "custom_op"])
def test_a_weight_that_the_graph_writes_is_loaded_after_the_wait(write, x, weights):
    def fn(x, a, b, c):
        write(b)
        return F.linear(F.linear(F.linear(x, a), b), c)

    assert [loads_early for loads_early, _ in handshakes(fn, x, *weights)][-2:] == [False, True]


def test_weights_chosen_by_the_kernel_before_are_loaded_after_the_wait(x, weights):
    def fn(x, router, experts):
        return experts[F.linear(x[:1], router).argmax(-1)] @ x[0]

    assert not any(early for early, _ in handshakes(fn, x, weights[0][:3], torch.stack(weights)))


def test_a_launch_on_another_device_is_no_successor(x, weights):
    def fn(x, a, elsewhere):
        return F.linear(x, a).to("meta") @ elsewhere

    assert handshakes(fn, x, weights[0], weights[1].to("meta")) == [ALONE]


def test_a_matmul_that_may_be_the_librarys_shields_nothing(weights, device):
    def fn(rows, a, b):
        return F.linear(through_library(F.linear(rows, a).clone()[:2]), b)

    rows = torch.randn(40, 128, device=device)
    torch._dynamo.mark_dynamic(rows, 0, min=3, max=1000)
    assert handshakes(fn, rows, *weights[:2]) == [ALONE]


def test_no_weight_is_loaded_early_where_it_may_have_been_copied_into_the_traced_layout(x, weights):
    def fn(x, a, b):
        return torch.cond(x.sum() < 1e9, lambda: F.linear(F.linear(x, a), b), lambda: x + 1)

    assert not any(loads_early for loads_early, _ in handshakes(fn, x, *weights[:2]))
