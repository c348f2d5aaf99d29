# A stereo rig. The cameras are in the order of their sources, which need not be left and right.
# A point X in the first camera's frame is rotation_vector(X) + translation_m in the second's.
dde_rig: 1
size: [96, 64]
first:
  model: pinhole
  focal_px: [80.0, 80.0]
  centre_px: [47.5, 31.5]
  distortion: [0.0, 0.0, 0.0, 0.0, 0.0]
second:
  model: pinhole
  focal_px: [80.0, 80.0]
  centre_px: [47.5, 31.5]
  distortion: [0.0, 0.0, 0.0, 0.0, 0.0]
rotation_vector: [0.0, 0.0, 0.0]
translation_m: [-0.1, 0.0, 0.0]
