"""The registered parts and recipes, by name."""

from saltus import registry

BUNDLED = registry.recipes("train")
FOR_COMMANDS = {name: path for name, path in registry.recipes().items() if name not in BUNDLED}


def loaded(kind):
    return {name: registry.load(kind, name) for name in registry.provided(kind)}


def described():
    return {
        name: entry.tables["about"] for name, entry in registry.entries().items() if "about" in entry.tables
    }
