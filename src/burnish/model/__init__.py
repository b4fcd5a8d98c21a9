"""Runs any transformers causal language model on token ids: correct on all, fast where checked."""
