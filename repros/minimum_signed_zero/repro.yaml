title: Compiled minimum of 0.0 and -0.0 has another sign than in eager
source: https://github.com/pytorch/pytorch/issues/185610
reported_on: {device: cuda}
matrix:
  devices: [cuda, triton-interpreter]
  dtypes: [native]
  flags: [default]
expected:
  - {verdict: diverges}
