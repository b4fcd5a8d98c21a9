from burnish.configs.grpo import GFPOConfig
from burnish.trainers.grpo_variants import GFPOTrainer

__all__ = ["GFPOConfig", "GFPOTrainer"]
