title: Compiled view_copy raises on a transposed input
matrix:
  dtypes: [float32]
  flags: [default]
expected:
  - {verdict: crashes}
