"""Layers of teams of agents, as a file that a person can read and edit."""
