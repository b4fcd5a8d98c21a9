from burnish.configs.grpo import DPPOConfig
from burnish.trainers.grpo_variants import DPPOTrainer

__all__ = ["DPPOConfig", "DPPOTrainer"]
