"""What the methods' prompts share."""

import json
from collections.abc import Sequence

from pydantic import BaseModel

from saltus.records import Episode, as_text
from saltus.rollout.forms import Text

REWRITE = (
    "What should the agent be told instead, so that it does better on all such tasks? Speak to it directly."
)


class Rewrite(BaseModel):
    instruction: Text


class Note(BaseModel):
    note: Text


def sections(request: str, **parts: str | Sequence[str]) -> str:
    """The material under headings, and last the request, where a small model heeds it. Lists may be empty."""
    texts = {
        name: part or "(none)" if isinstance(part, str) else "\n\n".join(part) for name, part in parts.items()
    }
    shown = [f"## {name.replace('_', ' ')}\n{text}" for name, text in texts.items() if text]
    return "\n\n".join([*shown, request])


def excerpt(episode: Episode, chars: int, turns: int | None = None) -> str:
    """An episode as the writer reads it. With `turns`, only its start, and nothing of how it ends."""
    lines = []
    for step in episode.steps[:turns]:
        lines += [
            f"Seen: {as_text(step.observation)}",
            step.thought,
            f"{step.actor or 'Agent'}: {step.action}",
        ]
    if turns is None:
        facts = {key: value for key, value in episode.metadata.items() if key not in ("under", "trial")}
        lines += [
            f"Seen: {as_text(episode.final_observation or '')}",
            f"Score: {episode.reward}" + (f" {json.dumps(facts, ensure_ascii=False)}" if facts else ""),
        ]
    return clip("\n".join(filter(None, lines)), chars)


def clip(text: str, chars: int) -> str:
    """The task is at the start, and the outcome at the end."""
    if (excess := len(text) - chars) <= 0:
        return text
    return f"{text[: chars // 2]}\n[{excess} characters left out]\n{text[-(chars - chars // 2) :]}"
