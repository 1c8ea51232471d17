"""Reading users' documents and questions."""

import errno
import io
import json
import logging
from concurrent.futures import ThreadPoolExecutor

import PIL.Image
import pytest
from support.papers import LOCKED, MILL, PAGES, begun, files_in, write_pdf, write_rows
from support.runs import refusal

from saltus import SaltusError
from saltus.envs import host
from saltus.envs.documents import Documents, cache, pdf
from saltus.envs.documents.library import Library
from saltus.train.tasks import load_tasks


def opened(image):
    return PIL.Image.open(io.BytesIO(image.data))


def test_a_pdf_as_text_and_image(tmp_path):
    env = begun(tmp_path, corpus=write_pdf(tmp_path / "a.pdf"), show="both", image_size=120)
    text, image = env.step("search mill").observation.content
    assert text == "Page 2 of 5: Ada Vell built the mill." and opened(image).size == (120, 60)
    darkest, lightest = opened(image).convert("L").getextrema()
    assert darkest < 200 and lightest == 255 and env.step("fetch 3").observation.content[1] != image


def test_work_is_kept_by_content_and_shows_progress(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "saltus")
    monkeypatch.setattr(cache, "QUIET_SECONDS", 0)
    begun(tmp_path, corpus=write_pdf(tmp_path / "a.pdf"), show="image", image_size=32)
    for line in (
        "Reading the pages of a.pdf: 5 of 5",
        "Indexing documents: 1 of 1",
        "Rendering pages: 5 of 5",
    ):
        assert line in caplog.text
    with monkeypatch.context() as patch:
        patch.setattr(pdf, "_opened", None)
        env = begun(tmp_path, corpus=write_pdf(tmp_path / "b.pdf"), show="image", image_size=32)
        assert env.step("search mill").reward == 1
    assert begun(tmp_path, corpus=write_pdf(tmp_path / "b.pdf", PAGES[::-1])).step("search mill").reward == 0


def test_many_threads_render_each_page_once(tmp_path, monkeypatch):
    rendered, render = [], pdf.render
    monkeypatch.setattr(pdf, "render", lambda *given: rendered.append(given[1]) or render(*given))
    document = Library(write_pdf(tmp_path / "a.pdf"), tmp_path / "cache")[""]
    with ThreadPoolExecutor(20) as pool:
        pictures = list(pool.map(lambda i: document.picture(i % 5 + 1, 64), range(60)))
    assert sorted(rendered) == [1, 2, 3, 4, 5] and pictures == pictures[:5] * 12


def test_reading_has_no_deadline(tmp_path, monkeypatch):
    deadlines, during, extract, timeout = [], [], pdf.extract, host.asyncio.timeout
    monkeypatch.setattr(host.asyncio, "timeout", lambda delay: deadlines.append(delay) or timeout(delay))
    monkeypatch.setattr(pdf, "extract", lambda path: during.append(path) or extract(path))

    class Watched(Documents):
        async def preload(self):
            super().preload()
            during.append(deadlines[-1])

    settings = files_in(
        tmp_path, [MILL, MILL | {"question": "Who?", "split": "test"}], write_pdf(tmp_path / "a.pdf")
    )
    load_tasks(lambda: Watched(**settings), 60)
    assert during == [settings["corpus"], None]


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: write_pdf(path, trailer=LOCKED), "is encrypted"),
        (lambda path: path.write_bytes(write_pdf(path).read_bytes()[:40]), "is damaged"),
        (lambda path: path.write_bytes(b""), "is damaged"),
        (lambda path: write_pdf(path, []), "is damaged"),
        (lambda path: write_pdf(path, [""] * 3), "has no text"),
    ],
)
def test_a_bad_pdf_is_named_before_a_model_loads(tmp_path, capsys, write, cause):
    write(path := tmp_path / "bad.pdf")
    settings = [f"--set=env.{key}={value}" for key, value in files_in(tmp_path, corpus=path).items()]
    message = refusal(capsys, "eval", "documents", *settings, "--set=model.name=./no-such-model")
    assert f"{path} {cause}" in message


def test_a_scan_can_be_fetched_but_not_searched(tmp_path, caplog):
    env = begun(
        tmp_path, corpus=(scan := write_pdf(tmp_path / "a.pdf", [""] * 3)), show="image", image_size=32
    )
    assert env.step("search mill").observation.content == "Nothing found." and env.step("fetch 2").reward == 1
    assert "which no search finds: 3" in caplog.text
    with pytest.raises(SaltusError, match="has no text"):
        begun(tmp_path, corpus=scan, show="image", fetch=False)


def test_a_folder_holds_documents_of_every_kind(tmp_path):
    write_pdf((corpus := tmp_path / "corpus") / "one.pdf")
    (corpus / "two.txt").write_text("\f".join(PAGES), encoding="utf-16")
    (scans := corpus / "three").mkdir()
    for number in (1, 2, 10):
        PIL.Image.new("RGBA", (100 + number, 400), (0, 0, 0, 0)).save(scans / f"p{number}.png")
    (scans / "p2.txt").write_text(PAGES[1])
    for name in ("one", "one.pdf", "two", "three", "three.pdf"):
        env = begun(
            tmp_path, {"document": name}, corpus, show="both", image_size=400 if "three" in name else 64
        )
        assert env.step("search mill").observation.content[0].endswith(PAGES[1])
    third = opened(env.step("fetch 3").observation.content[1])
    assert third.size == (110, 400) and third.getpixel((0, 0)) == (255, 255, 255)
    for name, message in {
        "onee.pdf": "did you mean 'one.pdf'",
        "": "name one",
        "../corpus/one": "unknown",
    }.items():
        with pytest.raises(SaltusError, match=f"line 1: .*{message}"):
            begun(tmp_path, {"document": name}, corpus)
    (scans / "p11.png").write_text("no picture")
    with pytest.raises(SaltusError, match=r"p11\.png cannot be read as a picture"):
        begun(tmp_path, corpus=scans, show="image", image_size=32)


def test_a_folders_only_document_needs_no_name(tmp_path):
    assert begun(tmp_path, corpus=write_pdf(tmp_path / "pdfs/a.pdf").parent).step("search mill").reward == 1


def test_beirs_rows(tmp_path):
    pages = [{"_id": "x", "text": t, "metadata": {"doc_id": "d", "page": n}} for n, t in enumerate(PAGES, 1)]
    about = {"doc_id": "d", "split": "val", "evidence_pages": [2], "answers": ["Ada", "Vell"]}
    query = {"_id": "q1", "text": "Who?", "metadata": about}
    env = Documents(**files_in(tmp_path, [query], write_rows(tmp_path / "corpus.jsonl", pages[::-1])))
    [task] = env.tasks("validation")
    env.reset(task, 0)
    assert task.id == "q1" and [env.step(action).reward for action in ("search mill", "answer Vell")] == [
        1,
        5,
    ]


@pytest.mark.parametrize(
    ("numbers", "message"),
    [([0, 1], "from 1"), ([1, 3], "lacks page 2"), ([1, 1], "repeats page 1"), (["i"], "whole")],
)
def test_pages_must_be_numbered_through(tmp_path, numbers, message):
    corpus = write_rows(
        tmp_path / "pages.jsonl", [{"document": "d", "page": n, "text": "x"} for n in numbers]
    )
    with pytest.raises(SaltusError, match=message):
        begun(tmp_path, corpus=corpus)


def test_an_accent_may_be_composed_or_not(tmp_path):
    corpus = write_pdf(tmp_path / "corpus/cafe\u0301.pdf").parent
    assert begun(tmp_path, {"document": "caf\u00e9"}, corpus).step("search mill").reward == 1


def test_aldens_rows_count_pages_from_zero(tmp_path):
    row = {"evidence_pages": None, "doc_id": "report", "doc_length": 5, "answer_page_idx": ["1"]}
    assert begun(tmp_path, row).details()["evidence_pages"] == [2]
    assert (
        begun(tmp_path, row | {"answer": "The problem is not answerable"})
        .step("answer not answerable")
        .success
    )


@pytest.mark.parametrize("evidence", [["4"], "Ada Vell built the mill."])
def test_a_field_named_evidence_is_not_pages(tmp_path, evidence):
    assert begun(tmp_path, {"evidence": evidence}).details()["evidence_pages"] == [2]


def test_mmlongbenchs_samples(tmp_path, caplog):
    odd = [
        ("[]", "[2]", "List"),
        ("['mill', \"Ada's bridge\"]", "[2, 4, 4]", "List"),
        ("Not answerable", "[3]", "None"),
        ("Not answerable", "[3]", "None"),
        *(("8", pages, "Int") for pages in ("[]", "[0]", "[2, 1418]")),
    ]
    samples = [
        {
            "doc_id": "a.pdf",
            "doc_type": "Guide",
            "question": "Q ",
            "answer": a,
            "evidence_pages": p,
            "answer_format": f,
        }
        for a, p, f in odd
    ]
    (file := tmp_path / "samples.json").write_text(json.dumps(samples, indent=4))
    corpus = write_pdf(tmp_path / "documents/a.pdf").parent
    tasks = load_tasks(lambda: Documents(test_file=file, corpus=corpus, cache=tmp_path / "cache"), 60)
    assert len(tasks.repeats) == 3
    every = [*tasks.splits["test"], *tasks.repeats]
    read = sorted((task.data["answers"], task.data["evidence_pages"]) for task in every)
    assert read == [
        *[(["8"], [])] * 3,
        (["mill, Ada's bridge"], [2, 4]),
        (["none"], [2]),
        *[(["not answerable"], [])] * 2,
    ]
    assert "evidence is unknown: 3" in caplog.text


def test_a_question_without_evidence_is_not_trained_on(tmp_path, caplog):
    env = Documents(**files_in(tmp_path, [MILL | {"id": 1}, MILL | {"id": 2, "evidence_pages": [6]}]))
    assert [task.id for task in env.tasks("train")] == ["1"]
    assert "line 2 has the evidence page 6" in caplog.text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": " "}, "blank"),
        ({"question": None}, "has no 'question'"),
        ({"answer": ""}, "no answer"),
        ({"evidence_pages": "two"}, "whole number"),
        ({"evidence_pages": [1.5]}, "whole number"),
        ({"split": "extra"}, "split is"),
        ({"doc_length": 7}, "has 5 pages"),
        ({"document": "other"}, "unknown document"),
    ],
)
def test_a_faulty_question_is_refused_by_its_line(tmp_path, row, message):
    with pytest.raises(SaltusError, match=f"line 1.*{message}"):
        begun(tmp_path, row)


def test_questions_that_a_test_file_displaces_are_counted(tmp_path, caplog):
    files = files_in(tmp_path, [MILL | {"id": 1}, MILL | {"id": 2, "split": "test"}])
    env = Documents(
        **files, test_file=write_rows(tmp_path / "test.jsonl", [MILL | {"id": 3, "question": "Who?"}])
    )
    assert [task.id for task in env.tasks("test")] == ["3"] and "leaving out 1 rows" in caplog.text


def test_a_cache_that_is_cut_short_is_made_again(tmp_path):
    def seen():
        env = begun(tmp_path, corpus=write_pdf(tmp_path / "a.pdf"), show="both", image_size=32)
        return env.step("search mill").observation

    before, kept = seen(), list((tmp_path / "cache").rglob("*.*"))
    for file in kept:
        file.write_bytes(file.read_bytes()[:-9])
    assert len(kept) == 6 and seen() == before


def test_a_full_cache_is_named(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(SaltusError, match=r"cannot write to the cache .*No space left.*env\.cache"):
        begun(tmp_path, corpus=write_pdf(tmp_path / "a.pdf"))
    assert not any(path.is_file() for path in (tmp_path / "cache").rglob("*"))
