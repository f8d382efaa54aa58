title: masked_fill_ through a transposed view breaks another view of the tensor
notes: This program was generated, and then reduced, by repromatrix's hunt command.
matrix:
  devices: [cpu]
  dtypes: [native]
  flags: [default]
expected:
  - {verdict: crashes}
