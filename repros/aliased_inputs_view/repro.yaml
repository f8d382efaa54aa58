title: A view of an input that shares memory with a mutated one cannot be returned
source: https://github.com/pytorch/pytorch/issues/198095
notes: This program was generated, and then reduced, by repromatrix's hunt command.
matrix:
  devices: [cpu]
  dtypes: [native]
  flags: [default]
expected:
  - {verdict: crashes}
