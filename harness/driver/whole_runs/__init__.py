"""Comparing two whole runs of one script, on two sides."""
