"""Complex tensors through the backend: values, gradients, strides and aliasing, with no op left to ATen."""

import json
from pathlib import Path

import pytest
import torch

import fx_fuser
from tests.data import record_complex as recording
from tests.support.watching import assert_like_eager


def leaf(*shape, device, dtype=torch.complex64):
    return torch.randn(shape, device=device, dtype=dtype, requires_grad=True)


def arithmetic(z, w, x):
    return (z * w.conj() + 2j) / (w - x), torch.add(z, w, alpha=0.5j) ** 2, 1 / z - x / (3 + 1j), z.t() * 2


def functions(z, w, x):
    return z.exp() + w.log() * z.sqrt(), z.abs() + w.angle(), torch.polar(x.abs(), x * 2).sgn()


def views(z, w, x):
    y = z * w
    return y, y.conj(), y.conj().imag, y.real[1:], torch.view_as_real(y), y.mH * 2, y.conj().imag * x


def movement(z, w, x):
    rows = torch.tensor([2, 0, 2], device=z.device)
    joined = torch.cat([z, x, w[None]]).flip(0)
    return (
        torch.where(x > 0, z, 1j),
        joined[rows],
        torch.nn.functional.pad(z, (1, 2), value=3),
        z.masked_fill(x < 0, 2j),
    )


def reductions(z, w, x):
    return z.sum(0) * w, (z * x).mean(), z.cumsum(1), z.var(1), torch.linalg.vector_norm(z, dim=0)


def casts(z, w, x):
    return z.cdouble() * x, x.cfloat() + w, torch.complex(x, -x).real.double(), z.bool(), z == w, z.isnan()


@pytest.mark.parametrize(
    ("fn", "dynamic"),
    [*((fn, False) for fn in (arithmetic, functions, views, movement, reductions, casts)), (arithmetic, True)],
)
def test_complex_programs_are_fused_whole(fn, dynamic, device):
    def arguments(rows):
        return leaf(rows, 6, device=device), leaf(6, device=device), leaf(rows, 6, device=device, dtype=torch.float32)

    assert_like_eager(lambda: (fn, [arguments(4), arguments(5)][: 1 + dynamic]), dynamic=dynamic).assert_fused()


def test_the_gradient_by_a_complex_number_conjugates_no_tensor(device):
    watch = assert_like_eager(lambda: (lambda z: z / (3 + 1j) + z * 2j, [[leaf(4, 6, device=device)]]))
    assert not any("_conj" in label for segment in watch.segments for label in segment.labels.values())
    watch.assert_fused()


def test_a_rotary_embedding_is_one_kernel(device):
    def rotate(x, turns):
        return torch.view_as_real(torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) * turns).flatten(-2).to(x)

    def build():
        turns = torch.randn(9, 1, 16, device=device, dtype=torch.complex64)
        return rotate, [(torch.randn(2, 9, 4, 32, device=device, dtype=torch.bfloat16), turns)]

    watch = assert_like_eager(build)
    watch.assert_fused()
    assert len(watch.launches) == 1


def test_an_argument_may_be_a_lazy_conjugate_or_be_written(device):
    def fn(state, z):
        state.mul_(z)
        state[1].imag.add_(1)
        return state + z

    def build():
        state, z = torch.randn(2, 3, 5, device=device, dtype=torch.complex64)
        return fn, [(state.clone(), z.clone().conj()), (state.clone(), z.clone())]

    assert_like_eager(build).assert_fused()


def test_a_result_is_no_view_and_its_gradient_may_be_a_lazy_conjugate(device):
    z = leaf(5, device=device)
    results = [run(z) for run in (torch.compile(torch.exp, backend="fx_fuser"), torch.exp)]
    assert not results[0]._is_view()
    torch.testing.assert_close(*(torch.autograd.grad(y.conj(), z, z.detach()) for y in results))


def test_an_fft_is_a_library_call_between_kernels(device):
    def convolve(x, taps):
        return torch.fft.irfft(torch.fft.rfft(x.tanh()) * taps.exp()).relu()

    arguments = torch.randn(3, 16, device=device), torch.randn(9, device=device, dtype=torch.complex64)
    assert_like_eager(lambda: (convolve, [arguments])).assert_fused()
    report = fx_fuser.explain(convolve, *arguments)
    assert (len(report.kernels), len(report.library_calls), len(report.fallbacks)) == (3, 2, 0)


def test_edge_values_are_those_of_eager_on_a_gpu(device):
    z = recording.edges(device)
    if device == "cuda":
        expected = recording.results(z)
    else:
        recorded = json.loads(Path(recording.__file__).with_name("eager_complex.json").read_text())["cases"]
        expected = {name: torch.tensor(list(map(float, text.split()))).view(-1, 2) for name, text in recorded.items()}
    actual, wrong = torch.compile(recording.results, backend="fx_fuser", fullgraph=True)(z), []
    for name, want in expected.items():
        got = actual[name]
        size = want.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)
        floor = 2e-30 if name in ("atan", "atanh") else 1e-37  # eager's adds 1e-30 to 1, and so loses it
        is_right = (got == want) | (got.isnan() & want.isnan()) | ((got - want).abs() <= 4e-6 * size + floor)
        wrong += [
            f"{name} at {i}, {z[i]}: {got[i].tolist()} for {want[i].tolist()}"
            for i in (~is_right).any(1).nonzero()[:, 0]
        ]
    assert not wrong, "\n".join(wrong)


def test_the_first_call_of_an_op_that_conjugates_inside_is_right(device):
    assert_like_eager(lambda: (lambda z: torch.linalg.pinv(z) * 2, [(leaf(4, 3, device=device),)] * 2))
