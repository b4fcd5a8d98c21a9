from burnish.configs.ppo import PPOConfig
from burnish.trainers.ppo import PPOTrainer

__all__ = ["PPOConfig", "PPOTrainer"]
