"""The README's image: python benchmarks/readme_image.py docs/images/beside-sgbm.png"""

import sys
from pathlib import Path

import cv2
from skimage.data import stereo_motorcycle

from densedisp_edge import Stereo
from densedisp_edge.data.images import write_image
from densedisp_edge.evaluation.sgbm import SgbmMatcher
from densedisp_edge.models import DEFAULT_MODEL
from densedisp_edge.report.visualization import colorize_disparity, tile_images

MAX_DISPARITY = 64

if __name__ == "__main__":
    views = [cv2.cvtColor(view, cv2.COLOR_RGB2BGR) for view in stereo_motorcycle()[:2]]
    methods = {
        DEFAULT_MODEL: Stereo(max_disparity=MAX_DISPARITY, backend="cpu"),
        "OpenCV SGBM": SgbmMatcher(max_disparity=MAX_DISPARITY),
    }
    panels = {name: colorize_disparity(match(*views).disparity, MAX_DISPARITY) for name, match in methods.items()}
    write_image(Path(sys.argv[1]), tile_images(panels, columns=2))
