"""Question answering over one long document, which the agent searches and reads page by page."""

from saltus.envs.documents.env import Documents

__all__ = ["Documents"]
