"""What a definition can be refused with."""

from fx_fuser.errors import FuserError


class DefinitionError(FuserError, ValueError):
    """A statement is ill-typed, or its shapes are impossible."""


class MissingFeature(FuserError, AttributeError):
    """nvFuser may have this, and fx_fuser does not. As an `AttributeError`, it leaves `hasattr` working."""


def missing(name: str) -> MissingFeature:
    return MissingFeature(f"fx_fuser does not have nvFuser's {name}; docs/nvfuser.md lists what it has")
