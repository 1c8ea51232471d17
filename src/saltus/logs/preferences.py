"""Reads preference pairs. Each row gives a chosen and a rejected episode, which form a group of their own."""

import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from saltus.errors import SaltusError
from saltus.logs import marks
from saltus.logs.containers import records
from saltus.logs.formats.messages import system_of, turns_in_cell
from saltus.logs.formats.turns import Utterance, conversation
from saltus.logs.inputs import Input
from saltus.logs.options import Options
from saltus.logs.postprocess import with_tools
from saltus.logs.scan import DEMONSTRATION, Record, Scan
from saltus.logs.speakers import as_context
from saltus.logs.values import Malformed, as_object, as_string, located
from saltus.records import Episode
from saltus.seeds import wide

CONTEXT = "context_steps"
"""This metadata key of a preference's episode holds how many of its first steps are masked context."""
SIDES = {"chosen": 1.0, "rejected": 0.0}
_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")

log = logging.getLogger("saltus")


def holds_preferences(file: Path) -> bool:
    with suppress(SaltusError, StopIteration, AttributeError):
        return not next(_rows(file)).value.keys().isdisjoint(SIDES)
    return False


def read_preferences(file: Path) -> list[Episode]:
    episodes: list[Episode] = []
    skipped: dict[str, list[str]] = {}
    for row in _rows(file):
        with located(row.place):
            sides = _sides(as_object(row.value))
        if isinstance(sides, str):
            skipped.setdefault(sides, []).append(row.place)
            continue
        for side, episode in zip(SIDES, sides, strict=True):
            if reason := episode.metadata.get(marks.UNTRAINABLE):
                raise SaltusError(f"{row.place}: {reason}")
            episodes.append(replace(episode, id=f"{row.number} {side}", group=str(row.number)))
    for reason, places in skipped.items():
        log.warning("leaving out %d rows %s, from %s", len(places), reason, places[0])
    return episodes


def _rows(file: Path) -> Iterator[Record]:
    # The options only name the columns by which the header of a CSV file is found.
    scan = Scan(Options(action_field="chosen", messages_field="rejected"), {file})
    yield from records(Input(file), scan, lambda _: False)
    for warning in scan.warnings:
        log.warning("%s", warning)


def _sides(row: dict[str, Any]) -> list[Episode] | str:
    """Return the chosen and the rejected episode, or the reason why the row states no preference."""
    if not row.keys() >= SIDES.keys():
        raise Malformed('needs both "chosen" and "rejected"')
    if marks.is_masked(row):
        return "that are marked as not to be learned"
    if any(marks.is_empty(row[side]) for side in SIDES):
        return "with an empty reply"
    chosen, rejected = (_turns(row, side, is_reply=True) for side in SIDES)
    if chosen == rejected:
        return "whose chosen and rejected are alike"
    column = next((name for name in marks.PROMPTS if not marks.is_empty(row.get(name))), None)
    repeats_prompt = chosen[0].role != "assistant"
    prompt = _turns(row, column, is_reply=False) if column and not repeats_prompt else []
    shared = sum(1 for _ in itertools.takewhile(bool, map(Utterance.__eq__, chosen, rejected)))
    if not any(turn.role != "assistant" for turn in [*prompt, *chosen[:shared]]):
        if repeats_prompt:
            raise Malformed("has a chosen and a rejected that answer different prompts; give them the same")
        if empty := next((name for name in marks.PROMPTS if name in row), None):
            raise Malformed("is empty; fill it in, or remove the row", empty)
        raise Malformed(f'has no prompt, only {", ".join(row):.200}; name that column "prompt"')
    for side, turns in zip(SIDES, (chosen, rejected), strict=True):
        if not turns[shared:]:
            raise Malformed("has no reply that the other side lacks", side)
        if turns[shared].role != "assistant":
            raise Malformed("has a chosen and a rejected that answer different prompts; give them the same")
    opening = [*system_of(row, [*prompt, *chosen]), *prompt, *chosen[:shared]]
    unread = [name for name in (*marks.PROMPTS, *marks.BESIDE_PROMPT) if not (prompt and name == column)]
    episodes = [_side(row, opening, turns[shared:]) for turns in (chosen, rejected)]
    if not all(episode.steps and all(step.action for step in episode.steps) for episode in episodes):
        return "with an empty reply"
    # A copy of the chosen side, as UltraFeedback has, is no more than the row says.
    unread = [name for name in unread if row.get(name) != row["chosen"]]
    fault = marks.fault_in(row) or marks.unread_column(row, unread, episodes[0])
    return [
        marks.untrainable(_with_reward(e, reward), fault)
        for e, reward in zip(episodes, SIDES.values(), strict=True)
    ]


def _side(row: dict[str, Any], opening: Sequence[Utterance], turns: Sequence[Utterance]) -> Episode:
    context = (replace(turn, actor=DEMONSTRATION) for turn in opening)
    episode = with_tools(conversation([*context, *turns]), row)
    episode = as_context(episode, [step.actor == DEMONSTRATION for step in episode.steps])
    split = {"split": as_string(row["split"])} if "split" in row else {}
    metadata = {**episode.metadata, **split, CONTEXT: 0}
    return replace(episode, task_id=f"{wide(list(opening)):016x}", metadata=metadata)


def _with_reward(episode: Episode, reward: float) -> Episode:
    steps = [replace(step, reward=0.0, actor=None) for step in episode.steps]
    return replace(episode, steps=(*steps[:-1], replace(steps[-1], reward=reward)), success=bool(reward))


def _turns(row: dict[str, Any], name: str, is_reply: bool) -> list[Utterance]:
    """Parse a cell, perhaps a "Human:" and "Assistant:" transcript. A prompt loses an empty last turn."""
    text = row[name]
    if not (isinstance(text, str) and (start := _SPEAKER.match(text)) and start[1] == "Human"):
        return turns_in_cell(row, name, "assistant" if is_reply else "user")
    pieces = _SPEAKER.split(text)
    turns = [
        Utterance("user" if speaker == "Human" else "assistant", words)
        for speaker, words in zip(pieces[1::2], pieces[2::2], strict=True)
    ]
    return turns[:-1] if not is_reply and turns[-1] == Utterance("assistant") else turns
