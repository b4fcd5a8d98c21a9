"""The one training loop, with its callbacks, metrics, progress bar and checkpoints. It knows no method."""
