/* The C ABI of the CUDA kernels. docs/pipeline.md defines the operators that they compute.
 *
 * Unless its comment says otherwise, every function follows these conventions:
 * - Arrays are contiguous and in device memory, and workspaces are aligned to 16 bytes.
 * - Images are BGR [H,W,3]. Tensors are [C,H,W].
 * - `stream` is a cudaStream_t. The call only enqueues work on it. It neither allocates nor synchronizes, so it can be
 *   captured in a CUDA graph.
 * - The return value is a cudaError_t.
 *
 * bindings.py mirrors these declarations, and a test compares the two.
 */
#ifndef DDE_MRF_H
#define DDE_MRF_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
  int rows, columns;
} DdeSize;

/* Tensor layouts. */
enum {
  DDE_FLOAT_PLANES, /* float32 [C,H,W] */
  DDE_HALF_GROUPS   /* float16 [ceil(C/8),H,W,8], with zeros in the channels that pad the last group */
};
enum { DDE_CHANNELS_PER_GROUP = 8 };

/** Returns the description of the cudaError_t `code`, as a static string. */
const char* dde_get_error_string(int code);

/** Returns the digest of the source files from which the library was built, as a static string. */
const char* dde_get_source_digest(void);

/* ---- The Match operator ---- */

enum { DDE_MAX_MATCH_CHANNELS = 64, DDE_MAX_MATCH_LABELS = 512, DDE_MAX_MATCH_EXTENT = 8192, DDE_CUE_COUNT = 8 };

typedef struct {
  int channel_count;   /* C, from 1 to DDE_MAX_MATCH_CHANNELS */
  int rows, columns;   /* H and W, each from 1 to DDE_MAX_MATCH_EXTENT */
  int label_count;     /* from 1 to DDE_MAX_MATCH_LABELS */
  int direction_count; /* 4, 8 or 16 */
  int iteration_count; /* at least 1 */
  int is_sequential;   /* 1 for TRWP, 0 for ISGMR */
  int is_reweighted;   /* 1 for rho = 0.5, which requires is_sequential; 0 for rho = 1 */
} DdeMatchParameters;

/** Returns the size in bytes of the workspace of dde_match, or 0 if `parameters` are not supported. */
size_t dde_get_match_workspace_size(DdeMatchParameters parameters);

/**
 * Correlates two feature maps, aggregates the costs by message passing, and selects a disparity for each pixel.
 * @param left, right Features [C,H,W].
 * @param penalties [3 * direction_count / 2,H,W], as fractions from 0 to 1 of the maximum penalty.
 * @param disparity Output [H,W], in labels.
 * @param cues Output [DDE_CUE_COUNT,H,W].
 * @param workspace dde_get_match_workspace_size(parameters) bytes, which need no initialization.
 */
int dde_match(const float* left, const float* right, const float* penalties, float* disparity, float* cues,
              void* workspace, DdeMatchParameters parameters, void* stream);

enum { DDE_PHASE_CORRELATION, DDE_PHASE_AGGREGATION, DDE_PHASE_CUES };

/**
 * Runs one phase of dde_match, so that each can be timed. Call it for each phase in order, with the same arguments.
 * The parameters that are not listed here are those of dde_match.
 * @param cue_layout The layout of `cues`.
 * @param multiprocessor_count The number of multiprocessors that `stream` can use. It selects among equivalent kernels.
 * @param phase One of DDE_PHASE_*.
 */
int dde_match_phase(const float* left, const float* right, const float* penalties, float* disparity, void* cues,
                    void* workspace, DdeMatchParameters parameters, int cue_layout, int multiprocessor_count, int phase,
                    void* stream);

/* ---- The other operators ---- */

enum { DDE_PREPARE_WORKSPACE_BYTES = 1024 };

/**
 * Prepare: normalizes an image by its mean and deviation, and rearranges each 2x2 block into channels.
 * @param image An image of `image_size`.
 * @param planes Output of `plane_count` channels and `grid_size`, in `layout`.
 * @param workspace DDE_PREPARE_WORKSPACE_BYTES bytes, which need no initialization.
 * @param grid_size At least half of `image_size`. The image's border is replicated to fill it.
 * @param plane_count 4 for luminance alone, or 6 with two chrominance planes.
 */
int dde_prepare(const uint8_t* image, void* planes, void* workspace, DdeSize image_size, DdeSize grid_size,
                int plane_count, int layout, void* stream);

/**
 * Refine: mixes each coarse disparity with its neighbors, then upsamples by 2 and computes the confidence.
 * @param coarse_disparity A plane of `grid_size`, in labels.
 * @param logits The head's output: 10 + 4 * round_count planes of `grid_size`.
 * @param disparity, confidence Outputs of `image_size`. The disparity is in pixels.
 * @param workspace Two planes of `grid_size`.
 * @param dilations In host memory: the distance to the neighbors in each of the `round_count` mixing rounds.
 * @param round_count At least 1.
 * @param label_count The disparity is clamped to 2 * label_count.
 */
int dde_refine(const float* coarse_disparity, const float* logits, float* disparity, float* confidence,
               float* workspace, DdeSize image_size, DdeSize grid_size, const int* dilations, int round_count,
               int label_count, void* stream);

/**
 * ConfidenceFilter (the ONNX type Sift): sets the confidence to 0 at flying pixels and beside occlusion edges.
 * @param disparity, confidence Planes of `size`. The disparity is in pixels.
 * @param disparity_copy Output: `disparity`, unchanged.
 * @param filtered_confidence Output of `size`.
 */
int dde_filter_confidence(const float* disparity, const float* confidence, float* disparity_copy,
                          float* filtered_confidence, DdeSize size, void* stream);

/**
 * Downsample (the ONNX type Shrink): averages each 2x2 block of an image.
 * @param image An image of `full_size`.
 * @param half_image Output of half of `full_size`, rounded up.
 */
int dde_downsample(const uint8_t* image, uint8_t* half_image, DdeSize full_size, void* stream);

/**
 * Upsample (the ONNX type Enlarge): repeats each pixel in a 2x2 block, and doubles the disparity.
 * @param half_disparity, half_confidence Planes of half of `full_size`, rounded up.
 * @param disparity, confidence Outputs of `full_size`.
 */
int dde_upsample(const float* half_disparity, const float* half_confidence, float* disparity, float* confidence,
                 DdeSize full_size, void* stream);

/* ---- Convolutions, for compute capability 7.5 and later ---- */

enum { DDE_LINEAR, DDE_RELU, DDE_SIGMOID };
enum { DDE_MAX_PROJECTED_GROUPS = 4 };

typedef struct {
  void* data;
  int channel_count;
  int activation; /* DDE_LINEAR, DDE_RELU or DDE_SIGMOID */
  int layout;
} DdeConvolutionOutput;

typedef struct {
  const void *source, *skip; /* in DDE_HALF_GROUPS; `skip` may be null if skip_group_count is 0 */
  /* float16 tiles [8 outputs, 8 inputs], in this order: [source groups, kernel_size, kernel_size, output groups],
   * [skip groups, output groups], [projection groups, output groups]. */
  const void* weights;
  const float* bias;           /* the output's groups, then the projection's */
  DdeConvolutionOutput output; /* its `data` may be null, if only the projection is needed */
  /* A channel_count of 0 disables it. Otherwise `output` may have at most DDE_MAX_PROJECTED_GROUPS groups. */
  DdeConvolutionOutput projection;
  DdeSize output_size, source_size;
  int source_group_count, kernel_size, stride, dilation, padding, skip_group_count;
  int skip_shift; /* 0 if `skip` has `output_size`; 1 if it has half of that, and is upsampled by repetition */
} DdeConvolution;

/**
 * Computes output = activation(conv(source) + conv1x1(skip) + bias), then
 * projection = activation(conv1x1(output) + bias). Products are float16, and sums float32.
 * @param layer The tensors, weights and geometry.
 */
int dde_convolve(DdeConvolution layer, void* stream);

/* ---- Preprocessing and postprocessing of a frame ---- */

enum { DDE_PAIR_STATISTICS_BYTES = 80 };

typedef struct {
  const void* pixels;             /* gray, BGR or BGRA, of uint8 or uint16 */
  const float* rectification_map; /* [H,W,2]: the source x and y of each rectified pixel; null if already rectified */
  int64_t row_stride, pixel_stride, channel_stride; /* in bytes; channel_stride is 0 for gray */
  int is_16_bit;
  /* The bit depth of a 16-bit pair is estimated from every sample_step-th row and column. At most max_outlier_count
   * samples of each image may exceed it. */
  int sample_step, max_outlier_count;
} DdeInputImage;

/**
 * Converts a captured pair to 8-bit BGR and rectifies it.
 * @param left, right Captured images of `size`.
 * @param left_image, right_image Output images of `size`.
 * @param statistics Output of DDE_PAIR_STATISTICS_BYTES bytes, for dde_postprocess.
 */
int dde_rectify(DdeInputImage left, DdeInputImage right, uint8_t* left_image, uint8_t* right_image, void* statistics,
                DdeSize size, void* stream);

typedef struct {
  const uint8_t *left_valid_mask, *right_valid_mask; /* [H,W]: where each rectified view has data; or both null */
  float focal_px, center_x_px, center_y_px;
  float focal_times_baseline; /* in pixels times meters */
  float disparity_offset_px;
} DdeCalibration;

typedef struct {
  float *disparity, *confidence; /* [H,W] */
  uint8_t *image, *valid;        /* [H,W,3] and [H,W] */
  /* Each of these may be null, but `points` requires `depth`. They hold NaN at invalid pixels. */
  float *depth, *points;    /* [H,W] and [H,W,3], in meters */
  float* trusted_disparity; /* [H,W] */
} DdeResult;

/**
 * Computes a frame's result from the network's outputs.
 * @param disparity, confidence The network's outputs, of `size`.
 * @param image The rectified left image, which is copied to the result.
 * @param statistics From dde_rectify. If it found the two views identical, no pixel is valid.
 * @param calibration May be all zeros if `result.depth` is null.
 * @param min_parallax A pixel is valid only if its disparity plus the disparity offset is at least this times
 *   1 + x^2, where x is its normalized column. It may be infinite, of either sign.
 * @param result The output arrays.
 */
int dde_postprocess(const float* disparity, const float* confidence, const uint8_t* image, const void* statistics,
                    DdeCalibration calibration, float min_parallax, DdeResult result, DdeSize size, void* stream);

/* ---- Training and the general solver: float volumes [N,H,W,L], one direction for each call ---- */

enum { DDE_MAX_SWEEP_LABELS = 256 };

typedef struct {
  int batch_size, rows, columns, label_count;
} DdeVolumeShape;

typedef struct {
  int dy, dx;        /* the axis: dy > 0, or (0, 1) */
  int is_reverse;    /* 1 to pass messages along (-dy, -dx) */
  int is_reweighted; /* 1 for TRWP's rho = 0.5 */
} DdeSweepDirection;

/**
 * Computes the matching cost volume.
 * @param left, right Integer-valued features [N,H,C,W], where C is `channel_count`.
 * @param costs Output volume of `shape`.
 */
int dde_correlate(const float* left, const float* right, float* costs, DdeVolumeShape shape, int channel_count,
                  void* stream);

/**
 * Computes the gradient of dde_correlate, whose parameters `left`, `right`, `shape` and `channel_count` it takes.
 * @param costs_grad A volume of `shape`.
 * @param left_grad, right_grad Outputs [N,H,C,W].
 */
int dde_correlate_backward(const float* left, const float* right, const float* costs_grad, float* left_grad,
                           float* right_grad, DdeVolumeShape shape, int channel_count, void* stream);

/**
 * Passes min-sum messages along every scanline of `direction`.
 * @param base The volume to which each incoming message is added before it is sent on.
 * @param opposite The opposite direction's messages, which only reweighting reads. Null stands for zeros.
 * @param edges With a `table`, weights [N,H,W], or null for ones. Without, Match's integer penalties [N,3,H,W]. The
 *   values of the edge from pixel p to p + (dy, dx) are stored at p + (dy, dx).
 * @param table Pairwise costs [sender's label, receiver's label], or null.
 * @param messages Output volume.
 * @param source_labels, minima Output backpointers [N,H,W,L] and [N,H,W] for dde_sweep_backward, or both null.
 * @param shape Its label_count is at most DDE_MAX_SWEEP_LABELS.
 */
int dde_sweep(const float* base, const float* opposite, const float* edges, const float* table, float* messages,
              uint8_t* source_labels, uint16_t* minima, DdeVolumeShape shape, DdeSweepDirection direction,
              void* stream);

/**
 * Computes the gradient of dde_sweep, whose `edges`, `table`, backpointers, `shape` and `direction` it takes.
 * @param messages_grad A volume of `shape`.
 * @param base_grad Output volume. The gradient of `opposite` is its negative.
 * @param edges_grad, table_grad The gradients are added to these. Each is null if `edges` or `table` is.
 */
int dde_sweep_backward(const float* messages_grad, const float* edges, const float* table, const uint8_t* source_labels,
                       const uint16_t* minima, float* base_grad, float* edges_grad, float* table_grad,
                       DdeVolumeShape shape, DdeSweepDirection direction, void* stream);

#ifdef __cplusplus
}
#endif
#endif
