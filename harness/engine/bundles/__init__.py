"""A bundle as a case, and the candidates that are made from it."""
