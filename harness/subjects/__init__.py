"""The two sides of a comparison: a Program, run in eager, and a Candidate that should equal it."""
