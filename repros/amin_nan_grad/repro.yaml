title: The compiled gradient of amin after a bfloat16 sum is NaN
grad: backward
matrix:
  dtypes: [bfloat16]
  flags: [default]
expected:
  - {verdict: diverges}
