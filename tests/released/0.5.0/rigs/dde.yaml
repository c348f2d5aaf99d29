# A stereo rig. The cameras are in the order of their sources, which need not be left and right.
# A point X in the first camera's frame is rotation_vector(X) + translation_m in the second's.
dde_rig: 1
size: [320, 240]
first:
  model: pinhole
  focal_px: [259.9654443949985, 259.90697693124565]
  centre_px: [159.49543686089945, 119.91707156498134]
  distortion: [0.0007047169149594153, -0.0025549745525847473, 0.00031778299049699027, 0.00018411205425094198, 0.0]
second:
  model: pinhole
  focal_px: [260.2784868444072, 260.21546461754633]
  centre_px: [159.18456312655474, 119.86633489291295]
  distortion: [0.0022751017142508094, -0.007842910346099876, 0.00031285448618134653, -0.00020036610969586838, 0.0]
rotation_vector: [-0.0002252126630689223, 0.0010974081283821786, 5.700508366313745e-05]
translation_m: [-0.0799450902986283, -2.136446440406412e-05, 0.000718568787436651]
origin:
  made_by: densedisp-edge 0.5.0
  made_on: '2027-01-07T14:30:35+00:00'
  board: 9x6 chessboard of 30 mm squares
  pairs_used: '10'
  reprojection_error: 0.043 px
  row_error: 0.026 px
