"""A server on which clients train LoRA adapters and sample from them.

The modules here host the models and store their checkpoints. `tinker/` translates the Tinker protocol into calls of
them, and `lifecycle` starts and stops the whole.
"""
