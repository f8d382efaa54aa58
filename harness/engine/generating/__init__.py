"""Generating programs for `hunt`, and picking out those that are worth examining."""
