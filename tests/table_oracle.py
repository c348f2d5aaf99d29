"""Naive reference implementations of the five solvers for a pairwise table. Autograd provides reference gradients.

`weights` is [axis, H, W], with each weight at the later of its edge's pixels in raster order. As in the paper, `r`
indexes a direction, `j` is the sending pixel and `i` the receiving pixel.
"""

from functools import partial

import numpy as np
import torch

from oracle import DIRECTIONS, pass_messages


def compute_edge_costs(table, weights, r, j, i):
    """Return the weighted table of one edge as [label at j, label at i]."""
    return weights[r // 2][max(i, j)] * (table.T if r % 2 else table)


def compute_message(table, weights, belief, r, j, i):
    message = (belief[:, None] + compute_edge_costs(table, weights, r, j, i)).min(0).values
    return message - message.min(0).values


def iterate_edges(unary, r):
    """Yield (j, i) for each edge of direction `r`, with every pixel's incoming edge before its outgoing one."""
    pixels = list(np.ndindex(unary.shape[:2]))
    for i in pixels[:: -1 if r % 2 else 1]:
        if (j := (i[0] - DIRECTIONS[r][0], i[1] - DIRECTIONS[r][1])) in pixels:
            yield j, i


def run_sgm(unary, table, weights, directions, iterations):
    for _ in range(iterations):
        path_costs = torch.zeros(directions, *unary.shape, dtype=unary.dtype)
        for r, path_cost in enumerate(path_costs):
            for j, i in iterate_edges(unary, r):
                cost = unary[i] + (path_cost[j][:, None] + compute_edge_costs(table, weights, r, j, i)).amin(0)
                path_cost[i] = cost - cost.min()
        unary = torch.where(unary.isinf(), unary, path_costs.sum(0))
    return unary


def run_mean_field(unary, table, weights, directions, iterations):
    costs = unary
    for _ in range(iterations):
        probabilities, costs = torch.softmax(-costs, 2), unary.clone()
        for r in range(directions):
            for j, i in iterate_edges(unary, r):
                costs[i] += probabilities[j] @ compute_edge_costs(table, weights, r, j, i) / directions
    return costs


def run_trws(unary, table, weights, directions, iterations):
    pixels = list(np.ndindex(unary.shape[:2]))
    messages = torch.zeros(*unary.shape[:2], 4, unary.shape[2], dtype=unary.dtype)
    for is_reverse in (0, 1) * iterations:
        for j in pixels[:: -1 if is_reverse else 1]:
            for r in (is_reverse, 2 + is_reverse):
                if (i := (j[0] + DIRECTIONS[r][0], j[1] + DIRECTIONS[r][1])) in pixels:
                    belief = 0.5 * (unary[j] + messages[j].sum(0)) - messages[j][r ^ 1]
                    messages[i][r] = compute_message(table, weights, belief, r, j, i)
    costs = unary + messages[:, :, 1] + messages[:, :, 3]
    for i in pixels:
        for r, j in ((0, (i[0], i[1] - 1)), (2, (i[0] - 1, i[1]))):
            if j in pixels:
                costs[i] += compute_edge_costs(table, weights, r, j, i)[costs[j].argmin()]
    return costs


def compute_costs(unary, table, weights, method, directions, iterations):
    """Return the output costs [H, W, L] of `method`."""
    if method in ("isgmr", "trwp"):
        step = partial(compute_message, table, weights)
        return pass_messages(unary, step, method, directions, iterations, lambda belief: belief / 2)
    run_baseline = {"sgm": run_sgm, "mean_field": run_mean_field, "trws": run_trws}[method]
    return run_baseline(unary, table, weights, directions, iterations)


def compute_energy(unary, table, weights, labels):
    pairwise_sum = sum(
        compute_edge_costs(table, weights, r, j, i)[labels[j], labels[i]]
        for r in (0, 2)
        for j, i in iterate_edges(unary, r)
    )
    return float(pairwise_sum + sum(unary[i][labels[i]] for i in np.ndindex(labels.shape)))


def generate_table(rng, form, label_count):
    """Return a random table that is as asymmetric as `form` allows."""
    offsets = np.arange(label_count) - np.arange(label_count)[:, None]
    noise, (up_slope, down_slope, cap) = rng.random((label_count, label_count)), rng.uniform(0.1, 1, 3)
    linear = np.where(offsets > 0, up_slope * offsets, -down_slope * offsets) / label_count
    return {
        "potts": np.where(offsets == 0, 0.1 * cap * noise, cap),
        "banded": np.where(abs(offsets) <= max(label_count // 6, 1), noise, 1),
        "linear": 0.25 + np.minimum(linear, 0.4 + cap),
        "dense": noise,
    }[form]
