"""Runs the pass over a dataset that applies a format to every row."""
