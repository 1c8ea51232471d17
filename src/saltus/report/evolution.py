"""The report of `saltus evolve`: each accepted change as a diff, with its critique and score."""

import difflib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from saltus import files

PAGE = """<!doctype html>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Saltus: what evolved</title>
<style>
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 56rem; margin: 2rem auto; padding: 0 1rem }
pre, blockquote { white-space: pre-wrap; overflow-wrap: anywhere; margin: .5rem 0; padding: .5rem .8rem }
pre { background: #8881; border-radius: 6px }
blockquote { border-left: 3px solid #8886 }
ins, del, span { display: block; text-decoration: none }
ins { background: #2a53 }
del { background: #e443 }
</style>
{% macro change(row) %}
<h3>Round {{ row.round }}: {{ "no score" if row.score is none else "score %.3f" % row.score }}</h3>
{% if row.critique %}<blockquote>{{ row.critique }}</blockquote>{% endif %}
<pre>{% for line in diff(row.parent.splitlines(), row.text.splitlines()) if line[0] != "?" -%}
{% set tag = {"+": "ins", "-": "del"}.get(line[0], "span") %}<{{ tag }}>{{ line }}</{{ tag }}>
{%- endfor %}</pre>
{% endmacro %}
<h1>What evolved</h1>
<pre>{{ summary }}</pre>
{% for name, text in texts.items() %}<h2>{{ name }}</h2><pre>{{ text }}</pre>{% endfor %}
<h2>Accepted changes</h2>
{% for row in rows if row.kept %}{{ change(row) }}{% else %}<p>None.</p>{% endfor %}
<details><summary>Rejected changes</summary>
{% for row in rows if not row.kept %}{{ change(row) }}{% else %}<p>None.</p>{% endfor %}
</details>
"""


def write_report(
    path: Path, summary: str, rows: Sequence[Mapping[str, Any]], texts: Mapping[str, str]
) -> None:
    import jinja2

    page = jinja2.Template(PAGE, autoescape=True)
    files.write_text(path, page.render(summary=summary, rows=rows, texts=texts, diff=difflib.ndiff))
