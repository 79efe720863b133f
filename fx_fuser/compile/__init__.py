"""The driver of the compiler's middle: from a fusion to the executables of its variants."""
