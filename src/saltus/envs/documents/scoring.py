"""The turn rewards of ALDEN (arxiv.org/abs/2510.25668), and the metrics of a whole episode."""

import math
import re
from collections.abc import Collection, Sequence, Set
from statistics import fmean

from saltus.envs.answers import score_answer

REFUSAL = "not answerable"
"""The one answer of a question that its document does not answer."""
MALFORMED, NO_SUCH_PAGE, ANSWER_SCALE, WRONG_REFUSAL, MISSED_REFUSAL = -1.0, -0.5, 5.0, -5.0, -2.0
NEARNESS = 0.3
_ALL_OR_NOTHING = ("yes", "no", "noanswer")


def is_refusal(answer: str) -> bool:
    return bool(re.search(r"(?i)\b(not\s+|un)answerable\b", answer))


def search_reward(shown: Collection[int], evidence: Set[int], seen: Set[int]) -> float:
    return float(sum(page in evidence and page not in seen for page in shown))


def fetch_reward(page: int | None, evidence: Set[int], seen: Set[int]) -> float:
    if not evidence:
        return 0.0
    if page is None:
        return NO_SUCH_PAGE
    distance = fmean(abs(page - other) for other in evidence)
    return (1.0 if page in evidence else NEARNESS * math.exp(-distance / 2)) - (page in seen)


def answer_reward(answer: str, references: Sequence[str]) -> float:
    if is_refusal(answer) != (REFUSAL in references):
        return WRONG_REFUSAL if is_refusal(answer) else MISSED_REFUSAL
    return ANSWER_SCALE * answer_scores(answer, references)["f1"]


def answer_scores(answer: str, references: Sequence[str]) -> dict[str, float]:
    """Score as in SQuAD, except that a yes, a no or a refusal gets no credit for chance overlap."""

    def is_closed(text: str) -> bool:
        return bool(score_answer(text, _ALL_OR_NOTHING)["exact_match"])

    answer = re.sub(r"(?i)\bunanswerable\b", REFUSAL, answer)
    exact = score_answer(answer, references)["exact_match"]
    if is_closed(answer) or is_refusal(answer) != (REFUSAL in references):
        return {"exact_match": exact, "f1": exact}
    return score_answer(answer, [reference for reference in references if not is_closed(reference)])


def reading_scores(seen: Set[int], evidence: Set[int]) -> dict[str, float]:
    scores, hits = {"pages_read": float(len(seen))}, len(seen & evidence)
    if evidence:
        scores["evidence_recall"] = hits / len(evidence)
        scores["evidence_precision"] = hits / max(1, len(seen))
        scores["evidence_f1"] = 2 * hits / (len(seen) + len(evidence))
    return scores
