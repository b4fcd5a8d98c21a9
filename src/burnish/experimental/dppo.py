from burnish.configs.grpo_variants import DPPOConfig
from burnish.trainers.grpo_variants import DPPOTrainer

__all__ = ["DPPOConfig", "DPPOTrainer"]
