"""Sources that choose which tasks are played, how, and for how long."""
