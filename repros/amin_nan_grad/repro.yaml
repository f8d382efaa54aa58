title: The compiled gradient of amin after a bfloat16 sum is NaN
source: https://github.com/pytorch/pytorch/issues/186799
grad: backward
matrix:
  dtypes: [bfloat16]
  flags: [default]
expected:
  - {verdict: diverges}
