"""A method as a user gets it."""

from saltus.recipe.load import load_recipe


def shipped(name, changes=()):
    """The recipe that `method = name` gives on a user's environment: the method's settings, and no demo's."""
    return load_recipe(None, {"env.name": "quiz", "method": name, **dict(changes)})
