title: polygamma_ cannot be functionalized
notes: This program was generated, and then reduced, by repromatrix's hunt command.
matrix:
  devices: [cpu]
  dtypes: [native]
  flags: [default]
expected:
  - {verdict: crashes}
