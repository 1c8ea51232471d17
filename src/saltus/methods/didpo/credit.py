"""DiDPO: lines that several edits share are compared by the returns of the steps that wrote them."""

import heapq
import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from difflib import SequenceMatcher

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from saltus.credit import steps
from saltus.credit.by_refinement import code_spans
from saltus.credit.contract import Credit, Floats, Fraction, Pool, Weight, method
from saltus.credit.episode_level import episode_term
from saltus.credit.matching import Similar, by_characters
from saltus.credit.pooling import normalise
from saltus.records import Episode, Step

Edit = tuple[str, ...]
"""The lines of code that a step wrote."""
Anchor = dict[int, range]
"""For each step that has it, which of its lines."""


@method(source="description", reference="github.com/xuc865/verl-code", signals=("offsets",))
def didpo(
    group: list[Episode],
    diff_weight: Weight = 1.0,
    gamma: Fraction = 0.95,
    similarity: Fraction = 0.8,
    pairs: NonNegativeInt = 8,
    anchors: PositiveInt = 64,
    pool: Pool = "episodes",
    divide_by_std: bool = False,
) -> list[Credit]:
    """GRPO, plus for each token of an edit the return against other steps that wrote the same lines.

    A_token = Z(R) + diff_weight * Z(G_t; the steps that have the anchor covering the token)
    """
    flat = [step for episode in group for step in episode.steps]
    lines = [_lines(step) for step in flat]
    edits = [tuple(line[0] for line in own) for own in lines]
    returns, magnitudes = steps.returns(group, gamma)
    by_line = [np.zeros(len(edit)) for edit in edits]
    for anchor in _choose(_candidates(edits, pairs, by_characters(similarity)), anchors):
        rows = np.array(list(anchor))
        scores = normalise(
            returns[rows], None, magnitudes[rows], divide_by_std=divide_by_std, population=True
        )
        for row, score in zip(anchor, scores, strict=True):
            by_line[row][anchor[row]] = diff_weight * score
    base = episode_term(group, pool, divide_by_std)
    by_token = [base[at] + _spread(step, lines[at], by_line[at]) for at, step in enumerate(flat)]
    means = np.array(
        [tokens.mean() if len(tokens) else own for tokens, own in zip(by_token, base, strict=True)]
    )
    return steps.split(group, means, base=base, token_advantages=by_token)


def _lines(step: Step) -> list[re.Match[str]]:
    """The lines of the action's code, as they stand in the reply that it was read from."""
    text = step.calls[-1].text if step.calls else ""
    if (at := text.rfind(step.action)) < 0:
        return []
    line = re.compile(r".*\S")
    return [
        found for start, end in code_spans(step.action) for found in line.finditer(text, at + start, at + end)
    ]


def _spread(step: Step, lines: list[re.Match[str]], scores: Floats) -> Floats:
    """A line's score for each scored token that overlaps it, and 0 for the others."""
    spread = [np.zeros(len(call.scored)) for call in step.calls] or [np.zeros(0)]
    if lines:
        ends = np.array(step.calls[-1].signals["offsets"])
        starts = np.append(0, ends[:-1])
        for line, score in zip(lines, scores, strict=True):
            spread[-1][((line.start() < ends) & (starts < line.end()))[step.calls[-1].scored]] = score
    return np.concatenate(spread)


def _candidates(edits: list[Edit], pairs: int, similar: Similar) -> list[Anchor]:
    """Whole edits, and blocks that a diff of two aligns. Sorted, so that the order of episodes is nothing."""
    counts = Counter(filter(None, edits))
    distinct = sorted(counts, key=lambda edit: (-counts[edit], edit))
    blocks = {edit for edit in distinct if counts[edit] > 1}
    for first, second in itertools.islice(itertools.combinations(distinct, 2), pairs):
        blocks.update(_aligned(first, second, similar))
    alike: dict[str, list[Edit]] = defaultdict(list)
    for block in sorted(blocks):
        text = "\n".join(block)
        alike[next((founder for founder in alike if similar(text, founder)), text)].append(block)
    found = (
        {row: place for row, edit in enumerate(edits) if (place := _find(forms, edit))}
        for forms in alike.values()
    )
    return [anchor for anchor in found if len(anchor) > 1]


def _aligned(first: Edit, second: Edit, similar: Similar) -> Iterator[Edit]:
    for _, start, end, other_start, other_end in SequenceMatcher(None, first, second, False).get_opcodes():
        ours, theirs = first[start:end], second[other_start:other_end]
        if ours and theirs and similar("\n".join(ours), "\n".join(theirs)):
            yield from (ours, theirs)


def _find(forms: list[Edit], edit: Edit) -> range | None:
    places = ((range(at, at + len(form)), form) for at in range(len(edit)) for form in forms)
    return next((place for place, form in places if edit[place.start : place.stop] == form), None)


def _groupability(anchor: Anchor) -> float:
    length = sum(map(len, anchor.values())) / len(anchor)
    return (1 - math.exp(-length / 8)) * (1 - math.exp(-(len(anchor) - 1) / 8))


def _choose(candidates: list[Anchor], most: int) -> list[Anchor]:
    """Greedily raise the best groupability that covers each line; then the better anchor keeps an overlap."""
    scores = list(map(_groupability, candidates))
    cells = [[(row, line) for row, place in anchor.items() for line in place] for anchor in candidates]
    best: dict[tuple[int, int], float] = defaultdict(float)
    # A gain can only fall as others are chosen, so one that is still the highest when refreshed is the best.
    chosen: list[int] = []
    waiting = [(-math.inf, at) for at in range(len(candidates))]
    while waiting and len(chosen) < most:
        at = heapq.heappop(waiting)[1]
        gain = math.fsum(max(scores[at] - best[cell], 0) for cell in cells[at])
        if waiting and (-gain, at) > waiting[0]:
            heapq.heappush(waiting, (-gain, at))
        elif gain:
            chosen.append(at)
            best.update({cell: max(best[cell], scores[at]) for cell in cells[at]})
    taken: set[tuple[int, int]] = set()
    kept = []
    for at in sorted(chosen, key=lambda at: -scores[at]):
        free = {
            row: place for row, place in candidates[at].items() if not any((row, n) in taken for n in place)
        }
        if len(free) > 1:
            kept.append(free)
            taken.update((row, line) for row, place in free.items() for line in place)
    return kept
