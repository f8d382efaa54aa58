title: Shifting a bool tensor raises under torch.compile
notes: This program was generated, and then reduced, by repromatrix's hunt command.
matrix:
  devices: [cpu]
  dtypes: [native]
  flags: [default]
expected:
  - {verdict: crashes}
