from burnish.trainers.grpo_variants import GFPOConfig, GFPOTrainer

__all__ = ["GFPOConfig", "GFPOTrainer"]
