"""Other people's environments. An optional package is imported only when an instance is made."""
