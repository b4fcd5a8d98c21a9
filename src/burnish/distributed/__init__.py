"""The processes of a run: how they are arranged, what they exchange, and how one's error reaches all."""
