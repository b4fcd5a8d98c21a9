"""Sampling on stock `vllm serve` processes, over HTTP. vLLM itself is never imported."""
