title: Compiled signbit is false for -0.0 in float64
source: https://github.com/pytorch/pytorch/issues/187935
reported_on: {device: cuda}
matrix:
  devices: [cuda, triton-interpreter]
  dtypes: [native]
  flags: [default]
expected:
  - {torch: ">=2.9,<2.14", verdict: diverges}
