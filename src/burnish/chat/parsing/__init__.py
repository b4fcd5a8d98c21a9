"""Turns the ids that a model sampled back into a message, with its reasoning and tool calls."""
