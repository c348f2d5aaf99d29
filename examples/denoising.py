"""Denoising and inpainting, with one label for each gray level: python examples/denoising.py

The photograph is scikit-image's camera (CC0). Writes dde-examples/denoising.png.
"""

from pathlib import Path

import cv2
import numpy as np
from skimage.data import camera

from densedisp_edge import mrf

clean = cv2.resize(camera(), (256, 256), interpolation=cv2.INTER_AREA)
noisy = (clean + np.random.default_rng(0).normal(0, 20, clean.shape)).clip(0, 255).astype(np.uint8)
is_masked = cv2.putText(np.zeros_like(clean), "missing", (8, 190), cv2.FONT_HERSHEY_SIMPLEX, 2, 255, 3) > 0
noisy[is_masked] = 0

gray_levels = np.arange(256)
unary = (noisy[..., None] - gray_levels) ** 2
unary[is_masked] = 0  # uniform costs, so the pairwise term alone determines these labels
pairwise = 18 * abs(gray_levels - gray_levels[:, None])

solution = mrf.solve(unary, pairwise, "trwp", iterations=20)
restored = solution.labels.astype(np.uint8)

for name, image in (("before", noisy), ("after", restored)):
    unmasked_psnr, masked_psnr = (cv2.PSNR(image[region], clean[region]) for region in (~is_masked, is_masked))
    print(f"{name:6} PSNR {unmasked_psnr:.1f} dB, and {masked_psnr:.1f} dB in the masked region")

Path("dde-examples").mkdir(exist_ok=True)
cv2.imwrite("dde-examples/denoising.png", np.hstack([clean, noisy, restored]))
