"""Plans what a run holds in memory, and keeps on the host what the device has no room for."""
