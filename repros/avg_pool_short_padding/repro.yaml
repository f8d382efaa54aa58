title: Compiled avg_pool2d raises on a padding of one number
matrix:
  dtypes: [float32]
  flags: [default]
