title: A write through unfold on a bool tensor gives C++ that does not compile
notes: This program was generated, and then reduced, by repromatrix's hunt command.
matrix:
  devices: [cpu]
  dtypes: [native]
  flags: [default]
expected:
  - {torch: ">=2.14", verdict: crashes}
