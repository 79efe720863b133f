"""The errors that fx_fuser raises on purpose."""


class FuserError(RuntimeError):
    """The base of every error that names a cause the user can act on."""


class ToolchainError(FuserError):
    """A compiler is missing, or it refused a kernel."""


class MissingCompilerError(ToolchainError):
    """Nothing can be built here, so falling back to ATen would only hide it."""
