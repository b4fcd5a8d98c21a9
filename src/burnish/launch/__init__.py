"""Starts a command line of burnish as several ranks. It knows no flag, and importing it imports no engine."""
