"""Personalisation: a shared adapter for the task, and a small adapter for each user."""
