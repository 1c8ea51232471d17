"""Whether an environment's tools work. A toolbox shows a tool's exception to the model, and so hides it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from saltus.audit.episode_checks import Finding, advise, fault
from saltus.records import Episode, as_text
from saltus.toolcalls import FAILURE, TOOL_ERROR, ToolCall, read_calls, read_results, write_calls

EXAMPLES: dict[str, tuple[Any, Any]] = {
    **{"string": ("a", "2"), "integer": (1, 2), "number": (1.0, 2.5), "boolean": (False, True)},
    **{"array": ([], []), "object": ({}, {})},
}
_REFUSAL = re.compile(r"Error: (Value|Key|Index|Lookup|FileNotFound)Error|(?!Error: \w+(:|$))")
"""The errors with which a working tool rejects made-up arguments."""


def made_up_calls(tools: Sequence[Mapping[str, Any]]) -> list[str]:
    """Two calls of each tool, with different arguments if it requires any."""
    calls = []
    for function in (tool.get("function", tool) for tool in tools):
        parameters = function.get("parameters") or {}
        schemas = {
            name: parameters.get("properties", {}).get(name) for name in parameters.get("required", ())
        }
        for i in range(2):
            arguments = {name: _example(schema, i) for name, schema in schemas.items()}
            calls.append(write_calls([ToolCall(function["name"], arguments)]))
    return list(dict.fromkeys(calls))


def review_tools(episodes: Sequence[Episode], probes: Sequence[Episode]) -> list[Finding]:
    """Find tools whose every call failed. `probes` hold made-up calls, which a working tool may reject."""
    errors: dict[str, list[str | None]] = defaultdict(list)
    broken = set()
    for call, error in _calls([*episodes, *probes]):
        errors[call.name].append(error)
        if error and not (probes and call.arguments and _REFUSAL.match(error)):
            broken.add(call.name)
    failing = {name: results for name, results in errors.items() if all(results)}
    count = sum(map(len, errors.values()))
    if not failing:
        return (
            [Finding("ok", "tools", f"each of the {len(errors)} that were called has answered")]
            if errors
            else []
        )
    # An error that changes with made-up arguments is about them.
    broken &= {name for name, results in failing.items() if not probes or len(set(results)) == 1}
    name = next((name for name in failing if name in broken), next(iter(failing)))
    example = f"{name} said {failing[name][0]!r:.200}"
    if broken and len(failing) == len(errors):
        return [fault("tools", f"all {count} tool calls failed; {example}")]
    made_up = ", with made-up arguments" if probes else ""
    return [advise("tools", f"every call of {', '.join(failing)} failed{made_up}; {example}")]


def _calls(episodes: Sequence[Episode]) -> Iterator[tuple[ToolCall, str | None]]:
    """Each call, with its result if it failed. A made-up call that does not fit its schema is left out."""
    for episode in episodes:
        answers = [*(step.observation for step in episode.steps[1:]), episode.final_observation]
        for step, answer in zip(episode.steps, answers, strict=False):
            calls, text = read_calls(step.action), as_text(answer or "")
            results, flag = read_results(text)[0] or [text], step.signals.get(TOOL_ERROR)
            if len(results) == len(calls) and (step.valid or episode.id != "probe"):
                for call, result in zip(calls, results, strict=True):
                    failed = (flag and len(calls) == 1) or FAILURE.match(result)
                    yield call, (result or "nothing") if failed else None


def _example(schema: Any, i: int) -> Any:
    schema = schema if isinstance(schema, Mapping) else {}
    if schema.get("enum"):
        return schema["enum"][-i]
    if schema.get("anyOf"):
        return _example(schema["anyOf"][0], i)
    return EXAMPLES.get(str(schema.get("type")), EXAMPLES["string"])[i]
