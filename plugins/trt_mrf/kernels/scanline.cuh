// The geometry of the scanlines that cover a grid along one axis.
#pragma once

#include "device_utility.cuh"

namespace {

// The step between consecutive pixels of a scanline: dy > 0, or (0, 1).
struct Axis {
  int dy, dx;
};

// Counts the pixels at which a scanline starts: all of the top dy rows and, below those, the first |dx| columns (the
// last, if dx < 0).
struct ScanlineStarts {
  int top_count, border_width, count;

  __host__ __device__ ScanlineStarts(DdeSize size, Axis axis) {
    const int top_rows = axis.dy < size.rows ? axis.dy : size.rows, abs_dx = axis.dx < 0 ? -axis.dx : axis.dx;
    top_count = top_rows * size.columns;
    border_width = abs_dx < size.columns ? abs_dx : size.columns;
    count = top_count + (size.rows - top_rows) * border_width;
  }
};

// One scanline of a batch. A position counts steps in the direction of travel. A pixel index is in raster order
// within the sample.
struct Scanline {
  int sample_index, length, origin, stride;
  bool is_reverse;

  // `index` enumerates the scanlines of the first sample, then those of the second, and so on.
  __device__ Scanline(DdeSize size, Axis axis, bool is_reverse, int index) : is_reverse(is_reverse) {
    const ScanlineStarts starts(size, axis);
    const int start_index = index % starts.count, border_index = start_index - starts.top_count;
    const int y = border_index < 0 ? start_index / size.columns : axis.dy + border_index / starts.border_width;
    const int inset = border_index < 0 ? start_index % size.columns : border_index % starts.border_width;
    const int forward_stride = axis.dy * size.columns + axis.dx;
    sample_index = index / starts.count;
    length = axis.dy ? (size.rows - 1 - y) / axis.dy + 1 : size.columns;
    if (axis.dx) length = min(length, (size.columns - 1 - inset) / max(axis.dx, -axis.dx) + 1);
    origin = y * size.columns + (axis.dx < 0 ? size.columns - 1 - inset : inset) +
             is_reverse * (length - 1) * forward_stride;
    stride = is_reverse ? -forward_stride : forward_stride;
  }

  __device__ int get_pixel_index(int position) const { return origin + position * stride; }

  // Returns the index of the pixel that stores the edge from `position` to the next. The last position has no such
  // edge, and gets an arbitrary valid index.
  __device__ int get_edge_index(int position) const { return get_pixel_index(min(position + !is_reverse, length - 1)); }
};

}  // namespace
