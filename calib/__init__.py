"""Stereo calibration: camera models, file formats, target detection, solving, rectification and health checks."""
