"""Writing small definitions, and running them twice: as written, and as their `repr` reads back."""

import torch

from fx_fuser import DataType, FusionDefinition


def define(write, *inputs):
    """`write` takes the definition and a handle for each input, and returns the outputs."""
    with FusionDefinition() as fd:
        types = {bool: DataType.Bool, int: DataType.Int, float: DataType.Double, complex: DataType.ComplexDouble}
        handles = [fd.from_pytorch(x) if torch.is_tensor(x) else fd.define_scalar(None, types[type(x)]) for x in inputs]
        for output in write(fd, *handles):
            fd.add_output(output)
    return fd


def read_back(text):
    scope = {"FusionDefinition": FusionDefinition, "DataType": DataType}
    exec(text, scope)
    with FusionDefinition() as fd:
        scope["nvfuser_fusion"](fd)
    return fd


def execute(fd, inputs):
    twin = read_back(repr(fd))
    assert repr(twin) == repr(fd)
    torch.manual_seed(1)
    outputs = fd.execute(inputs)
    torch.manual_seed(1)
    torch.testing.assert_close(twin.execute(inputs), outputs, rtol=0, atol=0, equal_nan=True)
    return outputs


def run(write, *inputs):
    return execute(define(write, *inputs), list(inputs))
