title: Compiled scatter_reduce also adds the padding of its block
source: https://github.com/pytorch/pytorch/issues/178871
reported_on: {device: cuda}
matrix:
  devices: [cuda, triton-interpreter]
  dtypes: [native]
  flags: [default]
expected:
  - {torch: ">=2.9,<2.13", verdict: diverges}
