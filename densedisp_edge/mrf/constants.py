"""The constants that define the operators of a model. The Numba, CUDA, torch and ONNX implementations all use them."""

# Input normalization (Prepare).
CONTRAST_EPSILON = 4.0  # gray levels added to an image's standard deviation, so that a uniform image stays uniform

# Matching (Match). A cost is below 256 and a pixel's messages sum to at most MESSAGE_BUDGET, so no belief exceeds 2048.
FEATURE_SCALE = 120.0  # length of a quantized feature vector; dot products of up to 64 channels then fit in int16
FEATURE_EPSILON = 0.01  # added to the squared length of a feature vector before normalization
COST_SHIFT = 7
UNCORRELATED_COST = 127  # cost = UNCORRELATED_COST - (dot >> COST_SHIFT)
OUT_OF_VIEW_COST = 72  # where x - label < 0: above the cost of a good match, and below that of a mismatch
MESSAGE_BUDGET = 1792
PENALTIES_PER_AXIS = 3  # for a label change of +1, of -1, and of any size
# The channels that Match passes to the refinement head. `selection.compute_disparity_and_cues` defines them.
CUES = ("margin", "cost", "slope", "curvature", "offset", "hidden", "step_x", "step_y")
MAX_MARGIN = 1024  # clamps the margin between the lowest and the second-lowest belief
MARGIN_UNIT = 256.0  # divides the margin cue
COST_UNIT = 32.0  # divides the cost, slope and curvature cues
STEP_SOFTNESS = 0.5  # a difference of d labels is passed to the head as the softsign d / (1 + STEP_SOFTNESS * |d|)

# Refinement and upsampling (Refine).
WEIGHT_SQUARINGS = 4  # exp(z) is approximated by max(0, 1 + z / n) ** n, with n = 2 ** WEIGHT_SQUARINGS
WEIGHT_POWER = 2**WEIGHT_SQUARINGS
RESIDUAL_UNIT = 0.25  # labels per unit of the residual channel
# Confidence is 0 within this many pixels of the maximum disparity, where surfaces nearer than the range accumulate.
RANGE_END_MARGIN = 4.0
# The first index of each group of the head's output channels.
RESIDUAL_CHANNEL = 0
CONFIDENCE_CHANNEL = 1
UPSAMPLING_CHANNEL = 2  # for each of a cell's four pixels, the horizontal neighbor's logit; then the vertical ones
MIXING_CHANNEL = 10  # for each mixing round, one logit for each of NEIGHBOR_OFFSETS
NEIGHBOR_OFFSETS = ((0, -1), (0, 1), (-1, 0), (1, 0))  # (dy, dx): left, right, up, down

# Confidence filter (Sift). It compares a pixel with its two neighbors at FILTER_RADIUS, horizontally and vertically.
FILTER_RADIUS = 6  # pixels
# A flying pixel's disparity lies between those of the two neighbors, and differs from both by more than this.
FLYING_PIXEL_MIN_GAP = 2.0
# Also, the neighbors at twice the radius differ by less than this multiple of their difference. A plane gives 2.
FLYING_PIXEL_MAX_SPAN_RATIO = 1.4
# Next to an occluding edge, the sum of the two neighbors exceeds twice the pixel's disparity by more than this.
OCCLUSION_EDGE_MIN_STEP = 4.0
# Multiplies the odds of the remaining pixels, because the head's confidence is calibrated on unfiltered pixels.
FILTERED_ODDS_GAIN = 1.5

# Label selection in the paper's networks (Argmax). Their scores are logits.
SCORE_GAIN = 16.0  # cost = ceil(SCORE_GAIN * (max score - score)), so only the best label has cost 0
MAX_COST = 255
FIXED_PENALTIES = (0.15, 0.15, 1.0)  # fractions of `get_max_penalty(directions)`
MEDIAN_WINDOW = 15  # pixels
AGREEMENT_WINDOW = 31  # confidence is the fraction of a square of this size that passes the left-right check


def get_max_penalty(directions: int) -> int:
    """Return the upper bound of a penalty, and therefore of a message, in units of cost."""
    return MESSAGE_BUDGET // directions


def count_penalty_channels(directions: int) -> int:
    """Return the number of channels in the penalty input of the Match operator."""
    return PENALTIES_PER_AXIS * directions // 2
