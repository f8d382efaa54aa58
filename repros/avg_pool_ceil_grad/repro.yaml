title: avg_pool1d with ceil_mode has a wrong gradient in its last window
source: https://github.com/pytorch/pytorch/issues/198119
grad: backward
matrix:
  dtypes: [float32]
  flags: [default]
expected:
  - {verdict: diverges}
