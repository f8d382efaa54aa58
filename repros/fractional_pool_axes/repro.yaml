title: Compiled fractional_max_pool3d reads its random samples in reverse order
matrix:
  dtypes: [float32]
  flags: [default]
expected:
  - {verdict: diverges}
