"""Judging a program on generated inputs.

It only makes cases, which `examine` compares and `judge` decides.
"""
