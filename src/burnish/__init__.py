"""Exact, fast post-training of language models, with TRL's interface."""
