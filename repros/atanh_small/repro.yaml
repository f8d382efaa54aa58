title: Compiled atanh returns 0 for small arguments
source: https://github.com/pytorch/pytorch/issues/198183
matrix:
  dtypes: [float32]
  flags: [default]
expected:
  - {verdict: diverges}
