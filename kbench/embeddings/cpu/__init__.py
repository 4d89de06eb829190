"""The CPU kernel: numba and LLVM vectors, registered as a native torch operator."""
