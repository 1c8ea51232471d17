"""Making a model forget."""
