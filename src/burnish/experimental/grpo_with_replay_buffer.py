from burnish.configs.grpo import GRPOWithReplayBufferConfig
from burnish.trainers.grpo_variants import GRPOWithReplayBufferTrainer

__all__ = ["GRPOWithReplayBufferConfig", "GRPOWithReplayBufferTrainer"]
