"""Every test is strict, and runs kernels on the GPU where there is one and on the emulator otherwise."""

import logging
import os
import secrets

import pytest
import torch
import torch._functorch.config
from torch._dynamo.utils import counters

from fx_fuser.toolchain import builder, toolkit

os.environ["FX_FUSER_STRICT"] = "1"
os.environ["FX_FUSER_EMULATE"] = "0" if torch.cuda.is_available() else "1"

# Tests patch the compiler, and a graph from an earlier run would hide that.
torch._functorch.config.enable_autograd_cache = False

# pytest gives a handler to each logger that does not propagate, and with one here Dynamo writes out every graph.
logging.getLogger("torch.__trace").propagate = True


def pytest_addoption(parser):
    parser.addoption("--hide-nvcc", action="store_true", help="build as on a machine with no CUDA toolkit: with NVRTC")


def pytest_configure(config):
    if config.getoption("--hide-nvcc"):
        folders = os.environ["PATH"].split(os.pathsep)
        os.environ["PATH"] = os.pathsep.join(folder for folder in folders if not os.path.exists(f"{folder}/nvcc"))
        for name in ("CUDA_HOME", "CUDA_PATH"):
            os.environ.pop(name, None)
        toolkit.STANDARD_HOMES = ()
        assert builder.choose("auto").name.lower() == "nvrtc"


@pytest.fixture
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def empty_graph_cache():
    """Turn the cache of graphs on, under keys that no other test has. Kernels are still shared."""
    counters.clear()
    tag = torch.compiler.config.patch(cache_key_tag=secrets.token_hex())
    with tag, torch._functorch.config.patch(enable_autograd_cache=True):
        yield
