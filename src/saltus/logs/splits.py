"""Splits a log into train, validation and test by the content of its tasks, and not by names or order."""

import unicodedata
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

from saltus.errors import SaltusError
from saltus.logs.speakers import turns_in
from saltus.records import Episode, as_text
from saltus.seeds import wide

Split = Literal["train", "validation", "test"]
Prompt = Callable[[Episode], int]

SPLIT_NAMES: dict[str, Split] = {"train": "train", "test": "test"}
SPLIT_NAMES |= dict.fromkeys(("validation", "valid", "val", "dev"), "validation")
"""The split that each spelling in a file's `split` column means."""


def is_held_out(episode: Episode) -> bool:
    """Tell whether the episode's own record puts it in the validation or test split."""
    return _stated_split(episode) in ("test", "validation")


def _stated_split(episode: Episode) -> Split | None:
    return SPLIT_NAMES.get(str(episode.metadata.get("split")).strip().lower())


class Families:
    """Clusters of episodes that must share a split: those of one task, and those with equal prompts.

    The prompt is the user's first message. Where that leaves one set, as in a game with a secret, it is the
    system prompt and the fewest observations that leave more.
    """

    def __init__(self, episodes: Sequence[Episode]) -> None:
        self.episodes = episodes
        depths = range(1, max(len(episode.steps) for episode in episodes) + 1)
        prompts: list[Prompt] = [_first_message, *(partial(_first_observations, depth) for depth in depths)]
        for prompt in prompts:
            self.prompt, self._prompts = prompt, list(map(prompt, episodes))
            self.members = _linked([episode.task_id for episode in episodes], self._prompts)
            if len(self.members) > 1:
                break

    def split(self, held_out: float) -> dict[Split, list[int]]:
        """Return the episode indices of each split.

        A family's place does not depend on the others, but training and the test each get at least one.
        """
        if len(self.members) < 2:
            raise SaltusError(
                "the log has one task, or all its tasks say the same, and one must be held out; "
                "add others, or try env.options.task_field"
            )
        # Hashed again, or a family with many prompts would get a low value.
        hashes = [wide(min(self._prompts[i] for i in members)) / 2**64 for members in self.members]
        stated = [{_stated_split(self.episodes[i]) for i in members} for members in self.members]
        # Holding out a family that is most of the log would leave little to train on.
        is_majority = [2 * len(members) > len(self.episodes) for members in self.members]
        has_test, has_validation = (any(name in names for names in stated) for name in ("test", "validation"))

        def side(i: int) -> Split:
            if "test" in stated[i] or "validation" in stated[i]:
                return "test" if "test" in stated[i] else "validation"
            if is_majority[i] or hashes[i] >= held_out:
                return "train"
            if hashes[i] < held_out / 2:
                return "train" if has_test else "test"
            return "train" if has_validation else "validation"

        sides = list(map(side, range(len(hashes))))
        free = sorted(
            (i for i, names in enumerate(stated) if names.isdisjoint(("test", "validation"))),
            key=lambda i: (is_majority[i], hashes[i]),
        )
        if len(free) < 2 - has_test:
            raise SaltusError("the log's column split leaves no task to train on, or none to test; change it")
        if "test" not in sides:
            sides[free[0]] = "test"
        if "train" not in sides:
            sides[free[-1]] = "train"
        splits: dict[Split, list[int]] = {"train": [], "validation": [], "test": []}
        for name, members in zip(sides, self.members, strict=True):
            splits[name] += members
        return splits


def _linked(tasks: Sequence[str], prompts: Sequence[int]) -> list[list[int]]:
    """Find, by union-find, the connected components of episodes that share a task or a prompt."""
    parents = list(range(len(tasks)))

    def root(i: int) -> int:
        while parents[i] != i:
            parents[i] = parents[parents[i]]
            i = parents[i]
        return i

    firsts: dict[str | int, int] = {}
    for i, keys in enumerate(zip(tasks, prompts, strict=True)):
        for key in keys:
            parents[root(i)] = root(firsts.setdefault(key, i))
    members: dict[int, list[int]] = {}
    for i in range(len(tasks)):
        members.setdefault(root(i), []).append(i)
    return list(members.values())


def _digest(*texts: str | None) -> int:
    """Hash texts, ignoring case and white space."""
    plain = (unicodedata.normalize("NFKC", text or "").casefold() for text in texts)
    return wide("held out", *("".join(text.split()) for text in plain))


def _first_message(episode: Episode) -> int:
    turns = (turn for i in range(len(episode.steps)) for turn in turns_in(episode, i))
    if episode.steps[0].observation and (first := next((t for t in turns if t.role == "user"), None)):
        return _digest(as_text(first.content))
    return _digest(episode.system)


def _first_observations(count: int, episode: Episode) -> int:
    return _digest(episode.system, *(as_text(step.observation) for step in episode.steps[:count]))
