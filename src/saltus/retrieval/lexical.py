"""BM25, from `bm25s`."""

import unicodedata
from collections.abc import Mapping

import numpy as np

from saltus.extras import require
from saltus.retrieval.index import Hit


class BM25:
    """An `Index` of texts by their ids. Ties keep the order of `texts`."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        require("search", "bm25s")
        import bm25s

        self._ids, self._model, words = list(texts), bm25s.BM25(), _words(list(texts.values()))
        self._empty = not any(words)
        if not self._empty:
            self._model.index(words, show_progress=False)

    def search(self, query: str, k: int) -> list[Hit]:
        [words] = _words([query])
        if self._empty or not words:
            return []
        scores = self._model.get_scores(words)
        matching = np.flatnonzero(scores)
        best = matching[np.argsort(-scores[matching], kind="stable")[:k]]
        return [Hit(self._ids[i], float(scores[i])) for i in best]


def _words(texts: list[str]) -> list[list[str]]:
    import bm25s

    texts = [unicodedata.normalize("NFC", text) for text in texts]  # A separate accent would split its word.
    # The default pattern drops single characters, and with them the 7 of "Apollo 7".
    return bm25s.tokenize(texts, token_pattern=r"\w+", stopwords="en", return_ids=False, show_progress=False)
