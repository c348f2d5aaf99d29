"""Sources of stereo frames: image files, video files and cameras. `base` has the interface, `factory` the table."""
