"""The errors that fx_fuser raises on purpose."""


class FuserError(RuntimeError):
    """The base of every error that names a cause the user can act on."""


class ToolchainError(FuserError):
    """A compiler is missing, or it refused a kernel."""
