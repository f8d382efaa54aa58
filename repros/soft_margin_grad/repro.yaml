title: Compiled soft_margin_loss loses small gradients
grad: backward
matrix:
  dtypes: [float32]
  flags: [default]
expected:
  - {verdict: diverges}
