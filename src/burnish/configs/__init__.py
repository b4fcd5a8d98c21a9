"""The options of every method, under TRL's names, and their translation into frozen settings."""
