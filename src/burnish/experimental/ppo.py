from burnish.trainers.ppo import PPOTrainer
from burnish.trainers.ppo_config import PPOConfig

__all__ = ["PPOConfig", "PPOTrainer"]
