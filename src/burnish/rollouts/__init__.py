"""Turns prompts into scored episodes, with the user's rewards, tools and environments. Start at `collector`."""
