# A stereo rig. The cameras are in the order of their sources, which need not be left and right.
# A point X in the first camera's frame is rotation_vector(X) + translation_m in the second's.
dde_rig: 1
size: [64, 48]
first:
  model: pinhole
  focal_px: [50.0, 50.0]
  centre_px: [31.0, 24.0]
  distortion: [-0.1, 0.02, 0, 0, 0]
second:
  model: pinhole
  focal_px: [51.0, 51.0]
  centre_px: [31.0, 24.0]
  distortion: [-0.1, 0.02, 0, 0, 0]
rotation_vector: [0.01, -0.02, 0.005]
translation_m: [-0.06, 0.001, 0.0]
