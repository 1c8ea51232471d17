"""An agent that serves a customer with tools, and is judged by the state that it leaves."""

from saltus.envs.support.env import Support

__all__ = ["Support"]
