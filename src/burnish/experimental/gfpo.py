from burnish.configs.grpo import GFPOConfig
from burnish.trainers.grpo import GFPOTrainer

__all__ = ["GFPOConfig", "GFPOTrainer"]
