"""A learner's passes on megatron-core. The masters stay in Hugging Face form; Megatron's model is their working copy."""
