"""Building the writer's prompts, and the reply schemas that several optimisers share."""

import json
from collections.abc import Sequence

from pydantic import BaseModel

from saltus.records import Episode, as_text
from saltus.rollout.forms import Text

TRIAL, INSTRUCTION_USED = "trial", "under"
"""Keys of `Episode.metadata` that hold bookkeeping, and that the writer is not shown."""
REWRITE = (
    "What should the agent be told instead, so that it does better on all such tasks? Speak to it directly."
)


# A reply schema has no docstring, since that would become part of the prompt.
class Rewrite(BaseModel):
    instruction: Text


class Note(BaseModel):
    note: Text


def build_prompt(request: str, **sections: str | Sequence[str]) -> str:
    """Put each section under a heading, and the request last, where a small model heeds it.

    An empty string is shown as "(none)", and an empty list is left out.
    """
    paragraphs = []
    for name, section in sections.items():
        text = (section or "(none)") if isinstance(section, str) else "\n\n".join(section)
        if text:
            paragraphs.append(f"## {name.replace('_', ' ')}\n{text}")
    return "\n\n".join([*paragraphs, request])


def transcript(episode: Episode, turns: int | None = None) -> str:
    """Render an episode as text. With `turns`, only that many are shown, and nothing of the outcome."""
    lines = []
    for step in episode.steps[:turns]:
        actor = step.actor or "Agent"
        lines += [f"Seen: {as_text(step.observation)}", step.thought, f"{actor}: {step.action}"]
    if turns is None:
        details = {k: v for k, v in episode.metadata.items() if k not in (TRIAL, INSTRUCTION_USED)}
        lines += [
            f"Seen: {as_text(episode.final_observation or '')}",
            f"Score: {episode.reward}" + (f" {json.dumps(details, ensure_ascii=False)}" if details else ""),
        ]
    return "\n".join(filter(None, lines))


def truncate_middle(text: str, chars: int) -> str:
    """Keep the start, which has the task, and the end, which has the outcome."""
    excess = len(text) - chars
    if excess <= 0:
        return text
    return f"{text[: chars // 2]}\n[{excess} characters left out]\n{text[-(chars - chars // 2) :]}"
