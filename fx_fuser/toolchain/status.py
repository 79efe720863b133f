"""The error codes that a launch returns. The CUDA runtime and the driver number them alike."""

MEANINGS = {
    1: "invalid argument, such as too many threads or too much shared memory",
    2: "out of memory",
    3: "CUDA is not initialized, as happens in a process forked after CUDA was used",
    4: "CUDA is shutting down",
    9: "invalid launch configuration",
    35: "the NVIDIA driver is missing, or older than the CUDA toolkit",
    98: "invalid device function",
    100: "no CUDA device was found",
    200: "the kernel's binary is invalid",
    201: "invalid device context",
    209: "the kernel was built for another GPU architecture",
    400: "invalid handle, such as a stream of another device",
    700: "an illegal memory access, in this kernel or an earlier one",
    701: "too many resources requested for the launch",
    702: "a kernel ran for too long and was stopped",
    710: "device-side assert triggered, in this kernel or an earlier one",
    715: "an illegal instruction, in this kernel or an earlier one",
    716: "a misaligned address, in this kernel or an earlier one",
    719: "unspecified launch failure, in this kernel or an earlier one",
    801: "the operation is not supported by this GPU or driver",
    900: "the operation is not permitted while a stream is capturing",
    901: "an earlier error has invalidated the stream's capture",
    906: "the default stream would depend on a stream that is capturing",
    912: "the GPU cannot place a cluster of this size",
}


def error_text(code: int) -> str:
    return f"CUDA error {code}: {MEANINGS.get(code, 'see cudaError_t in the CUDA runtime manual')}"
