"""A server that speaks the Tinker protocol. It translates requests, and holds no training logic."""
