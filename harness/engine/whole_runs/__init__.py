"""Following a script from its first step to its last, by itself or in step with another run."""
