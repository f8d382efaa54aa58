title: Compiled avg_pool2d raises on a padding of one number
grad: backward
matrix:
  dtypes: [float32]
  flags: [default]
expected:
  - {verdict: crashes}
