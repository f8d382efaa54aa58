title: x + 0 is returned as an alias of x
source: https://github.com/pytorch/pytorch/issues/197893
notes: This program was generated, and then reduced, by repromatrix's hunt command.
matrix:
  devices: [cpu]
  dtypes: [native]
  flags: [default]
expected:
  - {torch: ">=2.14", verdict: diverges}
