title: The gradient through a returned unfold view with overlapping windows is wrong
notes: This program was generated, and then reduced, by repromatrix's hunt command.
grad: backward
matrix:
  devices: [cpu]
  dtypes: [native]
  flags: [default]
expected:
  - {torch: ">=2.12", verdict: diverges}
