title: Compiled negation of 0.0 loses its sign, which atan2 shows
source: https://github.com/pytorch/pytorch/issues/185696
reported_on: {device: cuda}
matrix:
  devices: [cuda, triton-interpreter]
  dtypes: [native]
  flags: [default]
expected:
  - {torch: ">=2.9,<2.14", verdict: diverges}
