from burnish.configs.online_dpo import OnlineDPOConfig
from burnish.trainers.online_dpo import OnlineDPOTrainer

__all__ = ["OnlineDPOConfig", "OnlineDPOTrainer"]
