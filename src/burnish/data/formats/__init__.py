"""Turns a canonical row into the sequences that a family of methods trains on."""
