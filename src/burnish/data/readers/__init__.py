"""Reads files and datasets as rows."""
