"""Judging compiled calls as a program makes them, on copies, while the program goes on with its own
results.
"""
