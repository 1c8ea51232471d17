"""ALFWorld's text games, as `alfworld-download` lays them out."""

from saltus.envs.adapters.alfworld.env import ALFWorld

__all__ = ["ALFWorld"]
