"""Runs a command line of burnish as several ranks. The command imports it, so torch and Ray are imported late."""
