"""Shows and records how a run is going."""
