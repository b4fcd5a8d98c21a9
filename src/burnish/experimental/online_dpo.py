from burnish.trainers.online_dpo import OnlineDPOTrainer
from burnish.trainers.online_dpo_config import OnlineDPOConfig

__all__ = ["OnlineDPOConfig", "OnlineDPOTrainer"]
