"""Measuring whether rounding explains a difference: observations, replays, envelopes and the rules
for operators.
"""
