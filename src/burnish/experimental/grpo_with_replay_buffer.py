from burnish.configs.grpo import GRPOWithReplayBufferConfig
from burnish.trainers.grpo import GRPOWithReplayBufferTrainer

__all__ = ["GRPOWithReplayBufferConfig", "GRPOWithReplayBufferTrainer"]
