"""What a definition can be refused with. Each is also of the class that nvFuser raises in its place."""

from typing import NoReturn

from fx_fuser.errors import FuserError


class DefinitionError(FuserError, ValueError):
    """A statement is ill-typed, or its shapes are impossible."""


class SignatureError(DefinitionError, TypeError):
    """A statement has too many arguments or too few, or one of the wrong kind, such as a list for a tensor."""


class NothingDefined(DefinitionError, NotImplementedError):
    """A definition was executed before it was written."""


class ValidationError(FuserError, AssertionError):
    """An output is not the one that the caller expected."""


class MissingFeature(FuserError, AttributeError):
    """nvFuser may have this, and fx_fuser does not. As an `AttributeError`, it leaves `hasattr` working."""


def missing(name: str) -> MissingFeature:
    return MissingFeature(f"fx_fuser does not have nvFuser's {name}; docs/nvfuser.md lists what it has")


class Absent:
    """A name of nvFuser's that can be imported, and says that it is missing when it is used."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> NoReturn:
        raise missing(f"{self._name}.{attribute}")

    def __call__(self, *arguments: object, **keywords: object) -> NoReturn:
        raise missing(self._name)
