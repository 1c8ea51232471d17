"""A method of another package, installed as pip would: a package, and a real entry point."""

import importlib
import shutil
import sys
from contextlib import contextmanager

from saltus import registry

METHOD = """
[about]
summary = "Ten times the reward"
topic = "Multiples"
source = "original"
try = "train NAME --set model.name=tiny --set 'agent.system=Go on.' --set train.updates=1"

[provides]
credit.NAME = "credit:scaled"

[credit]
method = "NAME"
factor = 10

[demo]
extends = "lake"
rollout.tasks = 1
eval.tasks = 2
warmup.updates = 0
"""
ESTIMATOR = '''
from saltus import declare


@declare(needs=lambda settings: ["expert"] * (settings["factor"] > 5))
def scaled(group, factor: float = 10, offset: float = 0.0):
    """The reward times a factor."""
    return [factor * episode.reward + offset for episode in group]
'''
SCRIPT = """// Shown by default, in position 0.
RULES.set("NAME", ({ episode }, steps, { factor }) => ({
  value: factor * sum(episode.rewards),
  lines: [["Scaled", `${factor} </script> ${sum(episode.rewards)}`]],
}));
"""


def forget_registry():
    importlib.invalidate_caches()
    registry.entries.cache_clear()
    registry.provided.cache_clear()


@contextmanager
def installed(folder, name, script=False, method=METHOD):
    """Yields the method's folder."""
    site = folder / f"site-{name}"
    package, metadata = site / name, site / f"{name}-1.0.dist-info"
    files = {
        package / "__init__.py": "",
        package / "method.toml": method,
        package / "credit.py": ESTIMATOR,
        package / "README.md": "# Multiples\n\nAfter Quetelet.\n\n## Method\n\nA = 10 R\n",
        metadata / "METADATA": "Metadata-Version: 2.1\nName: NAME\nVersion: 1.0\n",
        metadata / "entry_points.txt": "[saltus.methods]\nNAME = NAME\n",
    }
    for path, text in (files | ({package / "viewer.js": SCRIPT} if script else {})).items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text.replace("NAME", name))
    sys.path.append(str(site))
    forget_registry()
    try:
        yield package
    finally:
        sys.path.remove(str(site))
        shutil.rmtree(site)
        for module in (name, f"{name}.credit"):
            sys.modules.pop(module, None)
        forget_registry()
