"""What a caller that no guard watches may pass to a segment."""

import pytest
import torch

from fx_fuser.compile.segment import CompiledSegment
from fx_fuser.definition import FusionDefinition
from fx_fuser.options import Options
from fx_fuser.runtime.arguments import ArgumentError
from tests.support.compiling import program_of


def doubling(example):
    traced = torch.empty_strided(example.shape, example.stride(), device="meta")
    return CompiledSegment(program_of(lambda x: x * 2, traced).fusion, example.device, Options())


def test_rows_that_differ_are_refused_where_they_were_to_repeat(device):
    repeated = torch.randn(8, device=device).expand(4, 8)
    segment = doubling(repeated)
    assert torch.equal(segment.run(repeated)[0], repeated * 2)
    with pytest.raises(ArgumentError, match=r"must have strides \[0, 1\], not \[8, 1\]"):
        segment.run(torch.randn(4, 8, device=device))


def test_lazy_arguments_are_read_by_their_values(device):
    x = torch.randn(8, device=device)
    segment = doubling(x)
    with FusionDefinition() as fd:
        handle = fd.from_pytorch(x)
        fd.add_output(fd.ops.add(handle, handle))
    for given, expected in [(x, x), (torch._neg_view(x), -x), (torch._efficientzerotensor(8, device=device), 0 * x)]:
        assert torch.equal(segment.run(given)[0], expected * 2)
        assert torch.equal(fd.execute([given])[0], expected * 2)
