"""A learner's passes on megatron-core. Its model is a working copy of masters that stay in Hugging Face form."""
