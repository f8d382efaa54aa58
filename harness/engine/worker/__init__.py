"""The fork server and its jobs.

This package and those below it (recording, file_view, subjects, numerics, torch_private, core) run
inside each release's own interpreter. So they need only the standard library and torch, and keep to
Python 3.9.
"""
