"""TRL's names at the edge: configs, the ledger of their options, and trainers that translate them for the loop."""
