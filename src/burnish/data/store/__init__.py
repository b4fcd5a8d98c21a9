"""Keeps encoded rows in memory-mapped files, within a run and between runs."""
