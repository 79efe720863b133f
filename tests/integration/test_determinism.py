"""With deterministic algorithms on, the last of several writes to one place wins, as it does in eager on a CPU."""

import pytest
import torch

from tests.support.watching import assert_close

SCATTERS = {
    "index_copy": lambda x, index, values: x.index_copy_(1, index[0, :, 0], values),
    "index_put": lambda x, index, values: x.index_put((index[0, :, :1] % 3, index[1, :, :4]), values[0, :, None]),
    "scatter": lambda x, index, values: x.scatter(1, index, values),
}


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", SCATTERS)
def test_the_last_write_wins(name, dynamic, deterministic, device, watch):
    arguments = torch.randn(3, 7, 8), torch.randint(5, (3, 300, 8)), torch.randn(3, 300, 8)
    got = watch.compile(SCATTERS[name], dynamic=dynamic)(*(x.to(device, copy=True) for x in arguments))

    assert torch.equal(got.cpu(), SCATTERS[name](*arguments))
    watch.assert_fused()


def test_a_float_accumulation_stays_on_aten(deterministic, device, watch):
    def fn(x, index):
        return x.index_add(0, index, x.sin())

    arguments = torch.randn(40, 8, device=device), torch.randint(3, (40,), device=device)
    assert_close(watch.compile(fn)(*arguments), fn(*arguments))
    watch.assert_fused(["index_add"])
