// The single translation unit of the kernels. Each included file ends with the functions of dde_mrf.h that it defines.
#include "dde_mrf.h"

#include "convolution.cuh"
#include "correlation.cuh"
#include "frame_io.cuh"
#include "match.cuh"
#include "prepare.cuh"
#include "refine.cuh"
#include "sweep.cuh"

const char* dde_get_error_string(int code) { return cudaGetErrorString(cudaError_t(code)); }

const char* dde_get_source_digest() { return DDE_SOURCE_DIGEST; }
