"""Image, disparity and depth files, stereo pairing, datasets and procedural scenes."""
