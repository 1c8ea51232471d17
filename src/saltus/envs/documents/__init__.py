"""Questions about one long document, which the agent searches and leafs through."""

from saltus.envs.documents.env import Documents

__all__ = ["Documents"]
