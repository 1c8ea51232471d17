"""Searching a corpus."""
