"""Classical stereo with census costs and no network: python examples/stereo.py

The pair is Middlebury's Motorcycle (Scharstein and others), as scikit-image ships it. Writes dde-examples/stereo.png.
"""

from pathlib import Path

import cv2
import numpy as np
from skimage.data import stereo_motorcycle

from densedisp_edge import mrf

LABEL_COUNT = 64


def compute_census(image: np.ndarray) -> np.ndarray:
    """Return the 5x5 census transform as float32 bits [H, W, 25]."""
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(image, 2, "edge"), (5, 5))
    return (windows > image[..., None, None]).reshape(*image.shape, -1).astype(np.float32)


*views, ground_truth = stereo_motorcycle()
left, right = (cv2.cvtColor(view, cv2.COLOR_RGB2GRAY) for view in views)
rows, columns = left.shape

left_bits, right_bits = compute_census(left), compute_census(right)
unary = np.full((rows, columns, LABEL_COUNT), 8, np.float32)  # a neutral cost where the match is out of view
for disparity in range(LABEL_COUNT):
    unary[:, disparity:, disparity] = abs(left_bits[:, disparity:] - right_bits[:, : columns - disparity]).sum(2)

distance = abs(np.arange(LABEL_COUNT) - np.arange(LABEL_COUNT)[:, None])
pairwise = 3 * np.minimum(distance, 6)
# Disparity changes cost less across intensity edges.
edge_weights = [np.where(abs(np.diff(left.astype(int), axis=axis)) < 10, 2, 1) for axis in (1, 0)]

results = {"unary only": unary.argmin(2)}
for method, iterations in (("sgm", 1), ("isgmr", 1), ("trwp", 20)):
    solution = mrf.solve(unary, pairwise, method, iterations=iterations, edge_weights=edge_weights)
    results[f"{method} x{iterations}"] = solution.labels

for name, labels in results.items():
    error_rate = (abs(labels - ground_truth)[np.isfinite(ground_truth)] > 2).mean()
    energy = mrf.energy(unary, pairwise, labels, edge_weights)
    print(f"{name:12} energy {energy:10,.0f}, {error_rate:.1%} off by over 2 px")

Path("dde-examples").mkdir(exist_ok=True)
montage = np.hstack(list(results.values())) * 255 // LABEL_COUNT
cv2.imwrite("dde-examples/stereo.png", cv2.applyColorMap(montage.astype(np.uint8), cv2.COLORMAP_TURBO))
