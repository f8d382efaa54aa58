title: Compiled scatter_add accumulates in bfloat16 on one CPU thread
matrix:
  dtypes: [bfloat16]
  flags: [default]
expected:
  - {verdict: diverges}
