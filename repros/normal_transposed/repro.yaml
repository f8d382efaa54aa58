title: Compiled torch.normal fails a stride assertion on a transposed std
settings: {fallback_random: true}
matrix:
  dtypes: [float32]
  flags: [default]
expected:
  - {torch: ">=2.9", verdict: crashes}
