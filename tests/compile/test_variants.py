import pytest
import torch
import torch.nn.functional as F

from fx_fuser.compile.segment import CompiledSegment
from fx_fuser.options import Options
from tests.support.watching import Watch


def row_sums(x):
    return x.sum(1)


def test_a_misaligned_call_does_not_displace_the_aligned_kernel(device):
    watch, pool = Watch(), torch.randn(4200, device=device)
    compiled = watch.compile(row_sums)
    for start in (1, 0, 3, 0):
        x = pool[start : start + 4096].view(8, 512)
        torch.testing.assert_close(compiled(x), row_sums(x), rtol=1e-4, atol=1e-4)
    (segment,) = watch.segments
    assert [bool(variant.misaligned) for variant in segment.variants] == [False, True]
    assert not segment.variant_for({}).misaligned


def test_later_sizes_do_not_change_the_bits_for_earlier_ones(device):
    compiled, x = Watch().compile(row_sums, dynamic=True), torch.randn(5, 4096, device=device)
    before = compiled(x)
    for width in (4099, 77, 20001, 300):
        compiled(torch.randn(5, width, device=device))
    assert torch.equal(compiled(x), before)


def test_with_deterministic_algorithms_the_bits_ignore_earlier_calls(device):
    inputs = [torch.randn(rows, 64, device=device) for rows in (3000, 700, 2100, 5, 4000)]

    def results(order):
        torch.compiler.reset()
        compiled = Watch().compile(lambda x: x.sum(0), dynamic=True)
        return {place: compiled(inputs[place]) for place in order}

    torch.use_deterministic_algorithms(True)
    try:
        forwards, backwards = results(range(5)), results(reversed(range(5)))
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(forwards, backwards, rtol=0, atol=0)
    torch.testing.assert_close(forwards, {place: x.sum(0) for place, x in enumerate(inputs)}, rtol=1e-4, atol=1e-3)


def append(n, device):
    def write(cache, rows, start):
        return cache.slice_scatter(rows * 2, 0, start, start + rows.shape[0])

    return write, (torch.randn(n + 3, 8, device=device), torch.randn(3, 8, device=device), n)


def pad_to_a_multiple(n, device):
    return lambda x: F.pad(x, (0, 0, 0, -x.shape[0] % 8)).sum(1), (torch.randn(8 * n, 3, device=device),)


def pad_to_a_least_length(n, device):
    return lambda x: F.pad(x, (0, 0, 0, torch.sym_max(0, 4 - x.shape[0]))) + 1, (torch.randn(n, 7, device=device),)


def last_rows(n, device):
    return lambda x, start: x[start:] + 1, (torch.randn(40, 7, device=device), -n)


def roll_back(n, device):
    return lambda x, shift: x.roll(shift, 0), (torch.randn(40, 7, device=device), -n)


@pytest.mark.parametrize("case", [append, pad_to_a_multiple, pad_to_a_least_length, last_rows, roll_back])
def test_an_empty_piece_or_a_negative_number_does_not_pin_the_sizes(device, case):
    watch = Watch()
    for n in range(9, 21):
        fn, arguments = case(n, device)
        torch.testing.assert_close(watch.compile(fn, dynamic=True)(*arguments), fn(*arguments))
    assert max(len(segment.variants) for segment in watch.segments) <= 2


def test_with_deterministic_algorithms_a_growing_width_shares_variants(device):
    watch = Watch()
    compiled = watch.compile(row_sums, dynamic=True)
    torch.use_deterministic_algorithms(True)
    try:
        for width in range(100, 129):
            x = torch.randn(5, width, device=device)
            torch.testing.assert_close(compiled(x), row_sums(x), rtol=1e-4, atol=1e-4)
    finally:
        torch.use_deterministic_algorithms(False)
    assert [variant.seen[max(variant.seen, key=str)] for variant in watch.segments[0].variants] == [100, 128]


def test_large_calls_never_settle_on_a_kernel_that_small_or_odd_ones_left(device):
    watch = Watch()
    watch.compile(lambda x: F.layer_norm(x, x.shape[-1:]), dynamic=True)(torch.randn(5, 24, device=device))
    fusion = watch.segments[0].fusion
    segment = CompiledSegment(fusion, torch.device("cpu"), Options())

    def schedule_for(*shape):
        sizes = {
            symbol: size
            for extent, size in zip(fusion.outputs[0].value.shape, shape, strict=True)
            for symbol in extent.symbols
        }
        if not segment.variant_for(sizes):
            segment.variants.append(segment.compile(sizes))
        assert segment.variant_for(sizes)
        return segment.variant_for(sizes).program.launches[0].bodies[0].schedule

    small = [schedule_for(9, width) for width in (24, 41, 301, 1501, 5001, 20001, 7, 1024)]
    assert len(segment.variants) == 4 and small[3].scheduler == "reduction"
    large = [schedule_for(30_000, width) for width in (1001, 1000, 768, 4096)]
    assert {schedule.scheduler for schedule in large} == {"normalization"}
    assert [schedule.tilings[-1].vector for schedule in large[1:]] == [4, 4, 4]
    for rows in (40, 900, 30_000):
        for width in (2**power + extra for power in range(3, 20) for extra in (0, 1, 4)):
            schedule_for(rows, width)
    assert len(segment.variants) <= 15
