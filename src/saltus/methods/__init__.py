"""One folder for each method: its `method.toml`, a README, and any code that no other method needs."""
