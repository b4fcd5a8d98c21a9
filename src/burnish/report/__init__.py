"""Writes one offline page from the records of runs, without importing torch or transformers."""
