"""Finds the `viewer.js` in each method's folder, which shows the arithmetic of its estimator.

The scripts come from installed methods only, and never from a run or a log.
"""

import re

from saltus import registry

SCRIPT_FILE = "viewer.js"
BASELINE = "grpo"
_POSITION = re.compile(r"^// Shown by default, in position (\d+)\.$", re.MULTILINE)


def method_scripts() -> dict[str, str]:
    """The text of each script, by its method's name."""
    methods = (entry for entry in registry.entries().values() if entry.is_method)
    paths = {entry.name: entry.path.with_name(SCRIPT_FILE) for entry in methods}
    return {name: path.read_text(encoding="utf-8") for name, path in paths.items() if path.is_file()}


def default_estimators() -> list[str]:
    """The estimators whose scripts ask to be shown by default, and then the episode-level baseline."""
    lines = {name: _POSITION.search(text) for name, text in method_scripts().items()}
    positions = {name: int(line[1]) for name, line in lines.items() if line}
    return [*sorted(positions, key=positions.__getitem__), BASELINE]
