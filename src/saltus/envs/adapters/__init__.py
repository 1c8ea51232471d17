"""Other people's environments. Each module imports its package only when an instance is made."""
