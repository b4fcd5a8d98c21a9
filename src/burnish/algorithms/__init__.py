"""The training methods. Each turns rows into `Step`s, and leaves the loop that applies them to `training`."""
