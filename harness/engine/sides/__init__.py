"""The two sides of a comparison: a Case, run in eager, and a Candidate that should equal it."""
