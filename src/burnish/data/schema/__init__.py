"""Recognises a dataset's schema by its columns, and converts each row to one canonical form."""
