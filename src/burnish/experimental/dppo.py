from burnish.configs.grpo import DPPOConfig
from burnish.trainers.grpo import DPPOTrainer

__all__ = ["DPPOConfig", "DPPOTrainer"]
