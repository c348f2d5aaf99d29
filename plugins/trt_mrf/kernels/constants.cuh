// The constants that define the operators. mrf/constants.py documents them, and a test compares the two files by name.
#pragma once

namespace {

// Prepare
constexpr float CONTRAST_EPSILON = 4.0;

// Match
constexpr float FEATURE_SCALE = 120.0;
constexpr float FEATURE_EPSILON = 0.01;
constexpr int COST_SHIFT = 7;
constexpr int UNCORRELATED_COST = 127;
constexpr int OUT_OF_VIEW_COST = 72;
constexpr int MESSAGE_BUDGET = 1792;
constexpr int PENALTIES_PER_AXIS = 3;
constexpr int MAX_MARGIN = 1024;
constexpr float MARGIN_UNIT = 256.0;
constexpr float COST_UNIT = 32.0;
constexpr float STEP_SOFTNESS = 0.5;

// Refine
constexpr int WEIGHT_SQUARINGS = 4;
constexpr float RESIDUAL_UNIT = 0.25;
constexpr float RANGE_END_MARGIN = 4.0;
constexpr int RESIDUAL_CHANNEL = 0;
constexpr int CONFIDENCE_CHANNEL = 1;
constexpr int UPSAMPLING_CHANNEL = 2;
constexpr int MIXING_CHANNEL = 10;

// ConfidenceFilter
constexpr int FILTER_RADIUS = 6;
constexpr float FLYING_PIXEL_MIN_GAP = 2.0;
constexpr float FLYING_PIXEL_MAX_SPAN_RATIO = 1.4;
constexpr float OCCLUSION_EDGE_MIN_STEP = 4.0;
constexpr float FILTERED_ODDS_GAIN = 1.5;

// Postprocessing, from runtime/result.py
constexpr float VALID_CONFIDENCE = 0.75;

// Converts the dot product of two quantized feature vectors to a matching cost.
__device__ int compute_matching_cost(int dot_product, bool is_out_of_view) {
  return is_out_of_view ? OUT_OF_VIEW_COST : UNCORRELATED_COST - (dot_product >> COST_SHIFT);
}

}  // namespace
