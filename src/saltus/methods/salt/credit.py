"""SALT: the episodes of a group form a graph, and steps on the same edge share their advantages."""

from collections.abc import Hashable, Iterator
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from saltus import parts
from saltus.credit import steps, tree
from saltus.credit.calling import by_group, call, inputs_of
from saltus.credit.contract import Context, Credit, Fraction, Pool, method
from saltus.credit.embeddings import Encoder, by_cosine, load_encoder
from saltus.credit.episode_level import dr_grpo, grpo, rloo
from saltus.credit.matching import match, states
from saltus.credit.normalisation import mean
from saltus.errors import SaltusError
from saltus.parts import Part
from saltus.records import Episode

BASES: dict[str, Part] = {"grpo": grpo, "dr_grpo": dr_grpo, "rloo": rloo}


def edges(episode: Episode, history: int, *, as_seen: bool = False) -> list[Hashable]:
    """Return each step's key: its pair (action, next state), after the `history` pairs before it.

    The first pair of an episode has no action, so a window that reaches the start says so.
    """
    path: list[Hashable] = [None] * (2 * len(episode.steps) + 2)
    path[1::2] = states(episode, as_seen=as_seen)
    path[2::2] = [step.action for step in episode.steps]
    return [tuple(path[2 * max(0, t - history) : 2 * t + 2]) for t in range(1, len(episode.steps) + 1)]


def _texts(episodes: list[Episode]) -> Iterator[str]:
    for episode in episodes:
        yield from (step.action for step in episode.steps)
        for content in [*(step.observation for step in episode.steps), episode.final_observation]:
            pieces = content if isinstance(content, tuple) else (content,)
            yield from (piece for piece in pieces if isinstance(piece, str))


def _load_base(base: str | Part, **forwarded: Any) -> tuple[Part, dict[str, Any]]:
    function = parts.load(base, BASES, "base") if isinstance(base, str) else base
    inputs = inputs_of(function)
    settings = {key: value for key, value in forwarded.items() if value is not None}
    for key in settings:
        if key not in parts.parameters(function, inputs):
            raise SaltusError(
                f"salt passes {key} to its base, but {base!r} has no such setting; leave it out"
            )
    return function, parts.settings(function, settings, inputs=inputs)


def _check(base: str | Part, history: int, similarity: float | None, encoder: Any, **forwarded: Any) -> None:
    _load_base(base, **forwarded)
    if (similarity is None) != (encoder is None):
        raise SaltusError(
            "salt matches by embeddings only with both settings, as in similarity=0.9 and "
            "encoder=sentence-transformers/all-MiniLM-L6-v2; give both or neither"
        )
    if encoder is not None:
        load_encoder(encoder)


@method(source="description", reference="arXiv:2510.20022", check=_check, reads_end=True)
def salt(
    episodes: list[Episode],
    context: Context,
    history: Annotated[int, Field(ge=1)] = 3,
    base: str | Part = "grpo",
    pool: Pool | None = None,
    divide_by_std: bool | None = None,
    similarity: Fraction | None = None,
    encoder: str | Encoder | None = None,
) -> list[Credit]:
    """The base advantage, averaged over steps that made the same move.

    A_t = the mean of the base advantage over the group's steps that have the same edge as step t

    An edge is the step's action and next state, with the `history` such pairs before it. `base` is `grpo`,
    `dr_grpo`, `rloo` or your own estimator, and gets `pool` and `divide_by_std`. Texts match exactly, or
    with `similarity` and `encoder`, if the cosine of their embeddings reaches `similarity`.
    """
    # It takes the whole batch so that its base may, and so that a text is embedded once for all groups.
    function, settings = _load_base(base, pool=pool, divide_by_std=divide_by_std)
    bases = call(function, episodes, context, settings)
    extras = (x for c in bases for x in (c.token_advantages, c.weights, c.value_targets, c.clip_scales))
    if any(extra is not None for extra in extras):
        raise SaltusError(f"salt needs a base that gives advantages alone, and {base!r} gives more")
    similar = None
    if similarity is not None and encoder is not None:
        similar = by_cosine(list(dict.fromkeys(_texts(episodes))), load_encoder(encoder), similarity)

    def merge(members: list[int]) -> list[Credit]:
        group = [episodes[i] for i in members]
        keys = [key for episode in group for key in edges(episode, history, as_seen=similar is not None)]
        same_edge = match(keys, similar)
        unmerged = np.concatenate([bases[i].advantages for i in members])
        merged = mean(unmerged, same_edge, tree.copies(group))
        merged[np.abs(merged) < 1e-12 * np.abs(unmerged)] = 0  # Advantages that cancel give exactly 0.
        return steps.split(group, merged, base=unmerged, matches=same_edge)

    return by_group(episodes, merge)
