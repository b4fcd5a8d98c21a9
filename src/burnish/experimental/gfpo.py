from burnish.configs.grpo_variants import GFPOConfig
from burnish.trainers.grpo_variants import GFPOTrainer

__all__ = ["GFPOConfig", "GFPOTrainer"]
