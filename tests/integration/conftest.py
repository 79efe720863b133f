import pytest
import torch

from tests.support.watching import Watch


@pytest.fixture
def watch():
    return Watch()


@pytest.fixture(autouse=True)
def full_precision_convolutions():
    """TF32 would turn a last-place difference in a convolution's input into one in its third digit."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
