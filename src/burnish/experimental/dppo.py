from burnish.trainers.grpo_variants import DPPOConfig, DPPOTrainer

__all__ = ["DPPOConfig", "DPPOTrainer"]
