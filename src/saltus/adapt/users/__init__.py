"""An adapter for each user."""
