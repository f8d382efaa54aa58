"""What users write: matrix.yaml and bundles, read into validated records."""
