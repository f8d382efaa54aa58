title: Compiled int64 arange times a constant overflows 32 bits
source: https://github.com/pytorch/pytorch/issues/175966
reported_on: {device: cuda}
matrix:
  devices: [cuda, triton-interpreter]
  dtypes: [native]
  flags: [default]
expected:
  - {verdict: diverges}
