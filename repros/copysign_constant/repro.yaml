title: Compiled copysign loses the sign of a constant -0.0
source: https://github.com/pytorch/pytorch/issues/174172
reported_on: {device: cuda}
matrix:
  devices: [cuda, triton-interpreter]
  dtypes: [native]
  flags: [default]
expected:
  - {torch: ">=2.9,<2.12", verdict: diverges}
