"""Infrastructure for CPU kernels: the SIMD type, atomics, the kernel cache, and thread and buffer pools."""
