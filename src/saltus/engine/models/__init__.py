"""Finding and loading models, and the vision tower of those that take images."""
