import torch

from tests.integration.watching import Watch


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
