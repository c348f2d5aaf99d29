"""A naive reference implementation of the Match operator. It shares no code and no constant with the package.

The recurrence uses torch and a full L x L table, so that autograd provides the reference gradients too. As in the
paper, `r` indexes a direction, `j` is the sending pixel and `i` the receiving pixel.
"""

import numpy as np
import torch

DIRECTIONS = [
    *[(0, 1), (0, -1), (1, 0), (-1, 0), (1, 1), (-1, -1), (1, -1), (-1, 1)],
    *[(1, 2), (-1, -2), (2, 1), (-2, -1), (2, -1), (-2, 1), (1, -2), (-1, 2)],
]


def apply_straight_through(function, values):
    """Return `function(values)`, with the gradient of the identity."""
    return function(values.detach()) + (values - values.detach())


def quantize_features(features):
    return apply_straight_through(torch.round, features * (120 / torch.sqrt((features**2).sum(0) + 0.01)))


def compute_costs(left, right, label_count):
    """Return the costs [H, W, L] of quantized features [C, H, W]."""
    rows, columns = left.shape[1:]

    def compute_column(x, label):
        if x < label:
            return torch.full((rows,), 72.0, dtype=left.dtype)
        return 127 - apply_straight_through(torch.floor, (left[:, :, x] * right[:, :, x - label]).sum(0) / 128)

    return torch.stack(
        [torch.stack([compute_column(x, label) for label in range(label_count)], 1) for x in range(columns)], 1
    )


def compute_penalty_message(belief, up_penalty, down_penalty, jump_penalty):
    """Return the normalized min over k of belief[k] + V(k, l). Ties prefer k = l, l - 1, l + 1 and then a jump."""
    label_count = len(belief)
    labels = torch.arange(label_count)
    offsets = labels[:, None] - labels  # [l, k]
    table = torch.where(
        offsets == 0, 0, torch.where(offsets == 1, up_penalty, torch.where(offsets == -1, down_penalty, np.inf))
    )
    candidates = torch.cat([belief + table, (belief + jump_penalty).expand(label_count, label_count)], 1)
    tie_ranks = torch.cat([(offsets != 0) * (2 + (offsets < 0)), (4 + labels).expand(label_count, label_count)], 1)
    argmins = (candidates.detach() * 1024 + tie_ranks).argmin(1)
    return candidates[labels, argmins] - belief[belief.argmin()]


def pass_messages(unary, compute_message, method, directions, iterations, reweight):
    """Return `unary` [H, W, L] plus all messages of ISGMR or TRWP.

    `compute_message(belief, r, j, i)` returns one message, and `reweight(belief)` scales a belief by TRWP's rho.
    """
    rows, columns, label_count = unary.shape
    pixels = [(y, x) for y in range(rows) for x in range(columns)]
    zero = torch.zeros(label_count, dtype=unary.dtype)
    messages = [dict.fromkeys(pixels, zero) for _ in range(directions)]
    for _ in range(iterations):
        previous = [dict(direction) for direction in messages]
        for r, (dy, dx) in enumerate(DIRECTIONS[:directions]):
            for i in pixels[:: -1 if r % 2 else 1]:
                j = (i[0] - dy, i[1] - dx)
                if j not in messages[r]:
                    continue
                if method == "trwp":
                    belief = reweight(unary[j] + sum(direction[j] for direction in messages)) - messages[r ^ 1][j]
                else:
                    other_axes = sum(previous[d][j] for d in range(directions) if d // 2 != r // 2)
                    belief = unary[j] + messages[r][j] + other_axes
                messages[r][i] = compute_message(belief, r, j, i)
    return unary + torch.stack([sum(direction[i] for direction in messages) for i in pixels]).view_as(unary)


def compute_beliefs(unary, penalties, genes):
    """Return the beliefs for `penalties` [3 * axes, H, W]: up, down and jump, at each edge's second pixel."""

    def compute_message(belief, r, j, i):
        up, down, jump = (plane[max(i, j)] for plane in penalties.split(3)[r // 2])
        return compute_penalty_message(belief, *((down, up) if r % 2 else (up, down)), jump)

    def reweight(belief):
        return apply_straight_through(torch.floor, genes.rho * belief)

    return pass_messages(unary, compute_message, genes.method, genes.directions, genes.iterations, reweight)


def apply_softsign(difference):
    return difference / (1 + abs(difference) / 2)


def compute_disparity_and_cues(unary, beliefs):
    """Return the disparity [H, W] and the cues [8, H, W] from the NumPy volumes [H, W, L]."""
    rows, columns, label_count = beliefs.shape
    labels = beliefs.argmin(2)
    disparity, cues = np.zeros((rows, columns)), np.zeros((8, rows, columns))
    for y, x in np.ndindex(rows, columns):
        label, belief = labels[y, x], beliefs[y, x]
        offset = 0
        if 0 < label < label_count - 1:
            lower_excess, upper_excess = belief[label - 1] - belief[label], belief[label + 1] - belief[label]
            offset = (lower_excess - upper_excess) / (2 * max(lower_excess, upper_excess) + 2)
        disparity[y, x] = label + offset
        margin = min([1024] + [belief[k] - belief[label] for k in range(label_count) if abs(k - label) > 1])
        lower, cost, upper = (unary[y, x, np.clip(label + k, 0, label_count - 1)] / 32 for k in (-1, 0, 1))
        occluder = max(labels[y, other_x] for other_x in range(columns) if other_x - labels[y, other_x] == x - label)
        cues[:, y, x] = (
            margin / 256,
            cost,
            lower - upper,
            lower + upper - 2 * cost,
            offset,
            apply_softsign(occluder - label) if x > label else -1,
            apply_softsign(disparity[y, x] - disparity[y, max(x - 1, 0)]),
            apply_softsign(disparity[y, x] - disparity[max(y - 1, 0), x]),
        )
    return disparity, cues


def compute_volumes(left, right, penalty_fractions, label_count, genes):
    """Return the costs and the beliefs, from the tensors of features [C, H, W] and fractions [3 * axes, H, W]."""
    unary = compute_costs(quantize_features(left), quantize_features(right), label_count)
    max_penalty = {4: 448, 8: 224, 16: 112}[genes.directions]
    penalties = apply_straight_through(torch.round, penalty_fractions.clamp(0, 1) * max_penalty)
    return unary, compute_beliefs(unary, penalties, genes)


def run_match(left, right, penalty_fractions, label_count, genes):
    """Return the disparity and the cues of the whole operator, from NumPy inputs."""
    unary, beliefs = compute_volumes(*map(torch.from_numpy, (left, right, penalty_fractions)), label_count, genes)
    return compute_disparity_and_cues(unary.numpy(), beliefs.numpy())


def generate_inputs(seed, channels, rows, columns, directions=4):
    """Return partly correlated features, and penalty fractions that include values outside [0, 1]."""
    rng = np.random.default_rng(seed)
    left = rng.normal(size=(channels, rows, columns))
    right = np.roll(left, -rng.integers(4), 2) + rng.uniform(0, 1) * rng.normal(size=left.shape)
    plane_count = 3 * directions // 2
    fractions = rng.uniform(-0.05, 1.05, (plane_count, rows, columns)) * rng.choice([0.1, 1], (plane_count, 1, 1))
    return left.astype(np.float32), right.astype(np.float32), fractions.astype(np.float32)
