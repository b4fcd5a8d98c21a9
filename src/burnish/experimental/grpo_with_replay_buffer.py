from burnish.trainers.grpo_variants import GRPOWithReplayBufferConfig, GRPOWithReplayBufferTrainer

__all__ = ["GRPOWithReplayBufferConfig", "GRPOWithReplayBufferTrainer"]
