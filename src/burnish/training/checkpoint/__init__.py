"""Writes, finds and resumes checkpoints."""
