from tests.integration.conftest import watch  # noqa: F401
