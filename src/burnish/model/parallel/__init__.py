"""Spreads a model over ranks, with FSDP2 and tensor parallelism."""
