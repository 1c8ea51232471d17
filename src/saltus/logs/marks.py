"""Reads a record's loss masks and labels, and detects content that Saltus could not show to a model.

Such a record can still be credited and viewed. Training refuses it, with the reason that is noted here.
"""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from saltus.logs import fields
from saltus.logs.values import as_flag, as_string, is_blank, outcome_or_none
from saltus.records import Episode, as_text

UNTRAINABLE = "untrainable"
"""This metadata key holds the reason why the episode cannot be trained on as the file has it."""

PROMPTS = ("prompt", "question", "instruction", "query", "input", "problem")
BESIDE_PROMPT = ("context", "history", "passage", "documents", "conversations", "messages")
"""Where a record has a prompt and a reply, these columns hold more of what the model is meant to see."""

_WEIGHTS = ("weight", "loss_weight", "loss_scale", "sample_weight")
_SWITCHES = ("loss", "loss_mask", "step_loss_mask", "train", "training", "trainable", "learn")
_LABELS, _FLAGS = ("label", "feedback", "rating"), ("kto_tag", "desirable", "thumbs_up", "is_good")
_GOOD, _BAD = ("good", "desirable", "chosen", "thumbs_up"), ("bad", "undesirable", "rejected", "thumbs_down")
_MEDIA = (
    "image", "img", "picture", "photo", "screenshot", "video", "audio",
    "image_url", "image_path", "image_file", "image_base64",
)  # fmt: skip
_MEDIA_FILE = re.compile(r"\A(data:|https?:)|\.(png|jpe?g|gif|webp|bmp|tiff?|mp[34]|wav|flac|webm)\Z", re.I)
_MESSAGES_AS_TEXT = re.compile(
    r"""\s*(\[\s*\{(?=.*['"](role|from)['"]\s*:)\s*['"](role|from|content|value)['"]\s*:
        | (<s>|<bos>|<\|begin_of_text\|>)?\s*
          (<\|(im_start|start_header_id|user|system)\|> | <start_of_turn> | \[INST\])
    )""",
    re.VERBOSE | re.DOTALL,
)
"""This pattern matches a list of messages as Python prints it, or as a chat template renders it."""


def untrainable(episode: Episode, reason: str | None) -> Episode:
    """Record `reason`, if there is one, in the episode's metadata. An earlier reason is kept."""
    return replace(episode, metadata={UNTRAINABLE: reason, **episode.metadata}) if reason else episode


def is_empty(cell: Any) -> bool:
    """Tell whether a cell is empty. pandas writes an empty cell as NaN."""
    if isinstance(cell, float):
        return math.isnan(cell)
    return not cell.strip() if isinstance(cell, str) else cell in (None, [], {})


def is_masked(value: dict[str, Any]) -> bool:
    """Tell whether a message, step or record is masked out of the loss."""
    marks = (fields.get(value, path) for path in fields.present(value, (*_WEIGHTS, *_SWITCHES)))
    is_off = any(number is not None and number <= 0 for number in map(_weight, marks))
    return is_off or bool(as_flag(value.get("masked")))


def verdict(value: dict[str, Any]) -> bool | None:
    """Read a binary label that calls the reply good or bad. A number is ignored, as it may be a class."""
    for path in fields.present(value, (*_LABELS, *_FLAGS)):
        label = as_string(fields.get(value, path)).strip().lower()
        if label in ("true", "false", *_GOOD, *_BAD):
            return label in ("true", *_GOOD)
        if path.endswith(_FLAGS) and (flag := as_flag(label)) is not None:
            return flag
    return None


def fault_in(value: dict[str, Any]) -> str | None:
    """Describe a field of a message, step or record that training would have to drop or guess at."""
    for name, cell in value.items():
        if _is_media(name, fields.unpacked(cell)):
            return f"{name} is not read; put each image in its message, as a data: URL"
        if name in _WEIGHTS and (number := _weight(cell)) is not None and number > 0 and number != 1:
            return f"{name} is {number:g}, and Saltus learns a turn in full or not at all; make it 0 or 1"
        if _is_unclear_mask(name, fields.unpacked(cell)):
            return f'{name} is not understood; give each turn that is not to be learned "loss": false'
    return None


def _is_media(name: str, cell: Any) -> bool:
    if name.removesuffix("s") not in _MEDIA or isinstance(cell, int) or is_blank(cell) or is_empty(cell):
        return False
    # The image of a coding task is the name of its container.
    return name != "image" or not isinstance(cell, str) or len(cell) > 255 or bool(_MEDIA_FILE.search(cell))


def _is_unclear_mask(name: str, cell: Any) -> bool:
    """Detect a mask that is ambiguous: true may hide or keep a turn, and a list may be by token."""
    if isinstance(cell, list) and name.removesuffix("s") in (*_WEIGHTS, *_SWITCHES, "mask"):
        return not all(map(as_flag, cell))
    return (name == "mask" and as_flag(cell) is not None) or (name == "train_detail" and bool(cell))


def structure_in(name: str, cell: Any) -> str | None:
    """Describe a cell that should be text, but holds an object, a list, or rendered messages."""
    if isinstance(cell, dict | list) and cell:
        return f"{name} is neither text nor messages, but {as_string(cell):.60}; write it as text"
    if isinstance(cell, str) and _MESSAGES_AS_TEXT.match(cell):
        return f"{name} holds messages as text, {cell!r:.60}; write them as a list of messages in JSON"
    return None


def unread_column(record: Mapping[str, Any], names: Iterable[str], episode: Episode) -> str | None:
    """Describe one of the columns `names` whose text appears nowhere in the episode."""
    cells = {name: record[name] for name in names if not is_empty(record.get(name))}
    if not cells:
        return None
    texts = [
        episode.system,
        *(part for step in episode.steps for part in (step.observation, step.thought, step.action)),
    ]
    transcript = _without_spaces("".join(as_text(part or "") for part in (*texts, episode.final_observation)))
    for name, cell in cells.items():
        if not all(text in transcript for text in _texts(fields.unpacked(cell))):
            return f"the column {name} is no part of the conversation; put it in the prompt, or remove it"
    return None


def _texts(cell: Any) -> Iterable[str]:
    if isinstance(cell, dict):
        key = next((key for key in ("content", "value", "text") if key in cell), None)
        return _texts(cell[key] if key else list(cell.values()))
    if isinstance(cell, list):
        return [text for item in cell for text in _texts(item)]
    return map(_without_spaces, re.split("</?think>", cell)) if isinstance(cell, str) else ()


def _without_spaces(text: str) -> str:
    return "".join(text.split())


def _weight(value: Any) -> float | None:
    return None if isinstance(value, dict) else outcome_or_none(value)
