"""Writing and running a small kernel by hand."""

import hashlib
import struct

import pytest
import torch

from fx_fuser import emulator, toolchain
from fx_fuser.codegen.kernel import Kernel
from fx_fuser.target import Target


def _make_kernel(parameters, body, threads=32, shared_bytes=0, cluster=1, signature=None):
    """The body sees `t` and `b`, its thread and block. Parameters are pointers unless a signature is given."""
    name = "probe_" + hashlib.sha256(repr((parameters, body, threads, shared_bytes, cluster)).encode()).hexdigest()[:12]
    source = (
        f'namespace fxf {{ extern "C" __global__ void __launch_bounds__({threads}) {name}({parameters}) {{\n'
        f"await_predecessor(); const int t = thread_index(), b = block_index();\n{body}\n}} }}"
    )
    return Kernel(name, source, signature or "P" * parameters.count("*"), threads, shared_bytes, cluster)


def _launch(kernel, blocks, *arguments):
    on_gpu = any(isinstance(argument, torch.Tensor) and argument.is_cuda for argument in arguments)
    if on_gpu:
        major, minor = torch.cuda.get_device_capability()
        [launcher] = toolchain.build([kernel], Target(arch=10 * major + minor))
    else:
        [launcher] = emulator.build([kernel])
    values = [argument.data_ptr() if isinstance(argument, torch.Tensor) else argument for argument in arguments]
    assert not launcher(struct.pack("@QQ" + kernel.signature, blocks, 0, *values))


@pytest.fixture
def make_kernel():
    return _make_kernel


@pytest.fixture
def launch():
    return _launch


@pytest.fixture
def memory():
    with emulator.Memory() as memory:
        yield memory


@pytest.fixture
def run(device):
    """Runs a kernel on copies of the tensors, on the GPU if there is one, and returns the copies."""

    def run(kernel, blocks, *tensors):
        tensors = [tensor.to(device, copy=True) for tensor in tensors]
        with emulator.Memory() as memory:
            if device == "cpu":
                for tensor in tensors:
                    memory.admit(tensor, writable=True)
            _launch(kernel, blocks, *tensors)
        return [tensor.cpu() for tensor in tensors]

    return run
