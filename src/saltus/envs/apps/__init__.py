"""Tasks solved by writing Python against a few apps, and checked by the state that they are left in."""

from saltus.envs.apps.env import Apps

__all__ = ["Apps"]
