"""Runs generated CUDA on the host, and reports what on a GPU would be a fault, a race or a hang.

Kernels are built by the host compiler against the twins in host/, which stand in for the PTX and send every access
and barrier through the checks in the rest of host/. It is a checker for tests, not a CPU back end.
"""

from fx_fuser.emulator.errors import DeviceAssertionError, EmulatorError
from fx_fuser.emulator.launch import build, tensor_map
from fx_fuser.emulator.memory import Memory

__all__ = ["DeviceAssertionError", "EmulatorError", "Memory", "build", "tensor_map"]
