"""`saltus curate`"""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter, validators

from saltus import credentials, files
from saltus.errors import SaltusError
from saltus.extras import require

if TYPE_CHECKING:
    from saltus.envs.documents.curation import Model

Count = Annotated[int, Parameter(validator=validators.Number(gte=0))]


def curate(
    questions: Path,
    /,
    *,
    corpus: Path,
    out: Path,
    min_pages: Count = 4,
    top: Count = 1,
    rewrite: float = 0.3,
    seed: int = 0,
    model: str | None = None,
    model_url: str | None = None,
    model_key_variable: str | None = None,
) -> None:
    """Drop the questions about documents that need no navigation, and have some refer to pages.

    Parameters
    ----------
    questions
        A file that the documents environment reads.
    corpus
        The documents.
    out
        A new file for the questions that are kept.
    min_pages
        Drop questions about a document with fewer pages.
    top
        Drop a question if searching for it shows all its evidence among this many results; 0 for never.
    rewrite
        The share of the kept questions to rewrite, of those that have evidence and name no page.
    seed
        The seed that picks the questions to rewrite.
    model
        Drop what this model answers without the document, and have it do the rewriting.
    model_url
        An OpenAI-compatible endpoint for that model. Without one, the model is a Hugging Face name or folder.
    model_key_variable
        The environment variable that holds its key.
    """
    from saltus.envs.documents.curation import curated
    from saltus.envs.documents.library import Library
    from saltus.envs.documents.questions import read_questions

    if os.path.lexists(out):  # Its rows are like any other questions, so no earlier output can be told apart.
        raise SaltusError(f"{out} exists, and curating overwrites nothing; give --out a new file")
    if not 0 <= rewrite <= 1:
        raise SaltusError(f"--rewrite is a share from 0 to 1, not {rewrite}")
    if not model and (model_url or model_key_variable):
        raise SaltusError("--model-url and --model-key-variable need --model, the model's name")
    with files.atomic(out) as scratch:
        scratch.touch()  # So that a folder that cannot be written shows before the work is done.
        ask = _model(model, model_url, model_key_variable, seed) if model else None
        all_questions = read_questions(questions, Library(corpus, files.cache_folder("documents")))
        result = curated(all_questions, min_pages, top, rewrite, seed, ask)
        counts = {"read": len(all_questions), "kept": len(result.rows)}
        report = json.dumps(counts | {"dropped": result.dropped, "rewritten": result.rewritten})
        if not result.rows:
            raise SaltusError(f"no question is left, so nothing was written: {report}")
        text = "".join(json.dumps(row) + "\n" for row in result.rows)
        scratch.write_text(credentials.scrub(text), encoding="utf-8")
    print(report)


def _model(name: str, url: str | None, key_variable: str | None, seed: int) -> "Model":
    from saltus.engine import Engine
    from saltus.evolve.writer import Writer, WriterSettings
    from saltus.rollout.chat_models import RemoteChatModel
    from saltus.rollout.forms import Text, form
    from saltus.rollout.local import LocalChatModel

    settings = WriterSettings(
        model=name, base_url=url, key_variable=key_variable, temperature=0, text_chars=300
    )
    settings.check("model")
    if not url:
        require("evolve", "llguidance")
    writer = Writer(
        settings,
        lambda: RemoteChatModel(settings) if url else LocalChatModel(Engine.load_frozen(name, None)),
        seed,
    )
    reply = form("Reply", text=(Text, ...))

    def ask(prompts: Sequence[str]) -> list[str | None]:
        replies = writer.write(prompts, reply, "curate")
        if len(replies) > 1 and not any(replies):
            raise SaltusError(
                f"none of the {len(replies)} replies of {name} could be read; try another --model"
            )
        return [parsed.model_dump()["text"] if parsed else None for parsed in replies]

    return ask
