from burnish.configs.preference import OnlineDPOConfig
from burnish.trainers.online_dpo import OnlineDPOTrainer

__all__ = ["OnlineDPOConfig", "OnlineDPOTrainer"]
