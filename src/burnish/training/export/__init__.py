"""Saves a trained model for others to load, in a folder or on the hub."""
