import pytest

from tests.integration.field_cases import CASES
from tests.support.watching import assert_like_eager


@pytest.mark.parametrize("dynamic", [None, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_matches_eager_with_no_fallback(case, dynamic, device):
    assert_like_eager(lambda: case(device), dynamic=dynamic).assert_fused()
