"""A candidate that is another program: a kernel, a fused rewrite, a package, another runtime."""
