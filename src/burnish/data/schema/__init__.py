"""Recognises a dataset's columns, and respells each row in one canonical form."""
