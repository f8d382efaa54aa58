# yaml-language-server: $schema=schemas/matrix.schema.json
torch: [2.12.1, 2.14.1, 2.16.0]
devices: [cpu, cuda, triton-interpreter]
dtypes: [float32, bfloat16]
flags:
  default: {}
  no-epilogue-fusion: {epilogue_fusion: false}
exclude:
  # These are bugs of the C++ backend, or of stages before any kernel.
  - devices: triton-interpreter
    repros: [amin_*, atanh_*, autograd_*, avg_pool_*, dynamic_*, fractional_*, intmin_*, norm_*, normal_*,
             scatter_add_*, shift_*, soft_*, view_*]
  # The interpreter is slow, and has no matmul templates for these flags to act on.
  - {devices: triton-interpreter, flags: [no-epilogue-fusion, max-autotune]}
