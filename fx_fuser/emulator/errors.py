"""How an emulated launch fails."""

from fx_fuser.errors import FuserError


class EmulatorError(FuserError):
    """A kernel did something that on a GPU is a fault, a race or a hang."""


class DeviceAssertionError(FuserError, IndexError):
    """A `device_assert` failed. Eager raises IndexError or RuntimeError for a bad index, so this is both."""
