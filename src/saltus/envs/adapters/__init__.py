"""Adapters for third-party environments. An optional package is imported only when an instance is made."""
