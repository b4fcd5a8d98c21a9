"""Runs a learner's passes on megatron-core, whose model is a working copy of masters in Hugging Face form."""
