"""A script as it was written: its processes, and each of its compiled calls."""
