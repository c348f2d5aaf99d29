"""The CUDA kernels and the TensorRT plugin: their sources, their build and the ctypes bindings of their C ABI."""
