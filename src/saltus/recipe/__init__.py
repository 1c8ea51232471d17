"""Recipes: reading the TOML, binding it to the parts that it names, and checking that they fit together."""
