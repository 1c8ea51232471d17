"""Decodes a call's token ids with the tokenizer that its run saved."""

from collections.abc import Iterable
from pathlib import Path

from tokenizers import Tokenizer

from saltus.errors import describe
from saltus.records import vocabulary_digest


class Vocabularies:
    def __init__(self, paths: Iterable[Path], notes: list[str]) -> None:
        self._tokenizers: dict[str | None, Tokenizer] = {}
        self._decoded: dict[tuple[str | None, int], str] = {}
        for path in paths:
            try:
                tokenizer = Tokenizer.from_file(str(path))
            except Exception as error:  # The library raises nothing narrower.
                notes.append(f"{path.parent.name}/{path.name} cannot be read ({describe(error)}).")
            else:
                # The hash keeps an id from being decoded with another model's vocabulary.
                self._tokenizers[vocabulary_digest(tokenizer.get_vocab())] = tokenizer

    def __contains__(self, digest: str | None) -> bool:
        return digest in self._tokenizers

    def decode(self, digest: str | None, token: int) -> str:
        if token < 0:
            return "\N{WHITE SQUARE CONTAINING BLACK SMALL SQUARE}"  # Part of an image.
        if (digest, token) not in self._decoded:
            known = token < 2**32 and self._tokenizers[digest].decode([token], skip_special_tokens=False)
            self._decoded[digest, token] = known or f"#{token}"
        return self._decoded[digest, token]
