import pytest

from fx_fuser.toolchain import cache
from tests.toolchain.samples import Wrapper, forget, require


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FX_FUSER_CACHE_DIR", str(tmp_path / "cache"))
    cache._warn_once.cache_clear()
    forget()
    yield
    forget()


@pytest.fixture
def nvcc(tmp_path, monkeypatch):
    wrapper = Wrapper(tmp_path / "boîte à $outils", require("nvcc").nvcc)
    monkeypatch.setenv("CUDA_HOME", str(wrapper.path.parent.parent))
    return wrapper


@pytest.fixture(params=["nvcc", "nvrtc"])
def compiler(request):
    require(request.param)
    return request.param
