"""From kernels to functions that launch them."""
