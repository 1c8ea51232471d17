"""Putting the data, the scripts and the styles into one file."""

import base64
import hashlib
import json
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

from saltus import files

MARK = b'<!doctype html>\n<meta name="generator" content="Saltus report">'
"""How every report begins."""

# They are joined into one script, which `app` starts.
SCRIPTS = (
    "dom data colours table arithmetic bellman explanation tokens conversation layout graph tree group "
    "curves tasks decisions diagnosis app"
)
STYLES = "page charts group"


def check_output(path: Path) -> None:
    files.check_output(path, "a Saltus report", lambda file: file.read(len(MARK)) == MARK)


def as_json(value: Any) -> str:
    """With no `<` in it, neither `</script>` nor `<!--` can change where its element ends."""
    return json.dumps(value, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")


def write_page(path: Path, data: dict[str, Any], groups: list[str]) -> None:
    """`groups` come as JSON already: as Python objects, all of them would take ten times the memory."""
    script = "\n".join(_static(f"{name}.js") for name in SCRIPTS.split())
    style = "\n".join(_static(f"{name}.css") for name in STYLES.split())
    inert = f'{{"groups":[{",".join(groups)}],{as_json(data).removeprefix("{")}'
    policy = (
        f"default-src 'none'; script-src '{_hash(script)}'; style-src '{_hash(style)}'; img-src data:; "
        "base-uri 'none'; form-action 'none'"
    )
    page = Template(_static("page.html")).substitute(policy=policy, style=style, data=inert, script=script)
    check_output(path)  # Reading may have taken minutes.
    files.write_text(path, page)


def _static(name: str) -> str:
    return (resources.files("saltus.report.viewer") / "static" / name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
