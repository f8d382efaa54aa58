"""Turning a running program into source and tensors: a bundle, a trace, or the statements of a
script.
"""
