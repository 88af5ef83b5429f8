"""The CPU kernels: Numba functions around register tiles that are emitted as LLVM IR."""
