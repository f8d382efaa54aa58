title: A write through unfold zeroes the elements that no window covers
source: https://github.com/pytorch/pytorch/issues/198102
notes: This program was generated, and then reduced, by repromatrix's hunt command.
matrix:
  devices: [cpu]
  dtypes: [native]
  flags: [default]
expected:
  - {verdict: diverges}
