"""Generated household tasks: find a thing, perhaps clean or heat it, and bring it somewhere."""

from saltus.envs.house.env import House

__all__ = ["House"]
