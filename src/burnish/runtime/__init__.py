"""What every layer needs around its own work: logs, the terminal, threads, stored state and loading from the hub."""
