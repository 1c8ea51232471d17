"""Training that needs no environment."""

from saltus.adapt.retriever import train_retriever

__all__ = ["train_retriever"]
