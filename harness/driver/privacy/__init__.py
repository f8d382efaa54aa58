"""Keeping private values out of all that is made for sharing: code, messages and paths."""
