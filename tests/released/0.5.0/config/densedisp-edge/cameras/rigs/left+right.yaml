# A stereo rig. The cameras are in the order of their sources, which need not be left and right.
# A point X in the first camera's frame is rotation_vector(X) + translation_m in the second's.
dde_rig: 1
size: [320, 240]
first:
  model: pinhole
  focal_px: [260.22339617548147, 260.2188031163941]
  centre_px: [159.48170964384852, 119.95864241269409]
  distortion: [0.0017672844441735515, -0.0018987858371434737, 0.00040126733278060946, 0.0003039089487499545, 0.0]
second:
  model: pinhole
  focal_px: [260.2702980085956, 260.26378814136115]
  centre_px: [159.16184884049076, 120.00324739342089]
  distortion: [0.003360987592378949, -0.01439643914067635, 0.0004238770409739305, -0.0001188176177589691, 0.0]
rotation_vector: [0.00019219568881129886, 0.0011462228771633816, 8.694463352113158e-05]
translation_m: [-0.07996049953398943, 7.67275289437836e-06, 0.00012143402205373727]
origin:
  made_by: densedisp-edge 0.5.0
  made_on: '2027-01-07T14:31:33+00:00'
  board: 9x6 chessboard of 30 mm squares
  pairs_used: '12'
  reprojection_error: 0.048 px
  row_error: 0.031 px
  cameras: '["/videos/left.mkv", "/videos/right.mkv"]'
