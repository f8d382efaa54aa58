title: Compiled fractional_max_pool3d reads its random samples in reverse order
source: https://github.com/pytorch/pytorch/pull/183628
matrix:
  dtypes: [float32]
  flags: [default]
expected:
  - {torch: ">=2.8", verdict: diverges}
