import json

import pytest
from support.endpoints import endpoint
from support.papers import MILL, files_in, write_pdf
from support.runs import refusal

from saltus.cli import main
from saltus.envs.documents import Documents

HARD = [
    MILL | {"question": f"When did mill {n} go?", "answer": "1802", "evidence_pages": [3]} for n in range(10)
]


@pytest.fixture
def curate(tmp_path, capsys):
    def run(rows, *options):
        files, out = files_in(tmp_path, rows), tmp_path / "curated.jsonl"
        out.unlink(missing_ok=True)
        main(["curate", str(files["file"]), f"--corpus={files['corpus']}", f"--out={out}", *options])
        tasks = Documents(**files | {"file": out}).tasks("train")
        return json.loads(capsys.readouterr().out), [task.data["question"] for task in tasks]

    return run


def test_each_rule_is_counted(curate):
    kept = [
        HARD[0],
        MILL | {"question": "Who built the mill on page 2?"},
        MILL | {"question": "Was the bridge by Bob or Ada Vell, in stone, with tolls?"},
        MILL | {"question": "Who sold the mill?", "answer": "Not answerable"},
    ]
    dropped = {
        "found_at_once": MILL,
        "repeated": HARD[0],
        "evidence_unknown": HARD[1] | {"evidence_pages": []},
        "answer_in_question": HARD[0] | {"question": "When, in 1802, did it go?"},
    }
    kept[2] |= {"evidence_pages": [2, 3]}
    report, questions = curate([*kept, *dropped.values()], "--rewrite=0")
    assert report == {"read": 8, "kept": 4, "dropped": dict.fromkeys(dropped, 1), "rewritten": {}}
    assert questions == [row["question"] for row in kept]
    assert curate([MILL | {"evidence_pages": [2, 3, 4]}], "--rewrite=1")[1] == [
        "See pages 2, 3 and 4. Who built the mill?"
    ]
    assert curate([MILL], "--top=0")[0]["kept"] == 1


def test_the_seed_picks_the_share_that_is_rewritten(curate):
    first, again, other = (curate(HARD, f"--seed={seed}") for seed in (1, 1, 2))
    assert first == again != other and first[0]["rewritten"] == {"by_rule": 3}
    assert sum(question.startswith("See page 3. When") for question in first[1]) == 3


def test_a_model_guesses_and_rewords(curate, monkeypatch):
    monkeypatch.setenv("THEIR_KEY", "a-long-key")

    def model(prompt):
        number = int(prompt.split("mill ")[1][0])
        if prompt.startswith("Answer"):
            return json.dumps({"text": "1802" if number == 0 else "no idea"})
        return json.dumps({"text": ["On page 3, when?", "On page 4, when?", "On page 3, 1802?"][number - 1]})

    with endpoint(model) as (url, requests):
        remote = "--model=scripted", f"--model-url={url}", "--model-key-variable=THEIR_KEY"
        report, questions = curate(HARD[:4], "--rewrite=1", *remote)
    assert requests[0]["key"] == "Bearer a-long-key"
    assert report["dropped"] == {"answered_without_document": 1}
    assert questions == ["On page 3, when?", *(f"See page 3. {row['question']}" for row in HARD[2:4])]


def test_nothing_is_overwritten_and_nothing_empty_is_written(tmp_path, capsys):
    files, out = files_in(tmp_path, HARD), tmp_path / "out.jsonl"
    command, before = (
        ["curate", files["file"], "--corpus", files["corpus"], "--out"],
        files["file"].read_bytes(),
    )
    assert "overwrites nothing" in refusal(capsys, *command, files["file"])
    assert '"short_document": 10' in refusal(capsys, *command, out, "--min-pages=6")
    assert "from 0 to 1" in refusal(capsys, *command, out, "--rewrite=30")
    assert files["file"].read_bytes() == before and not out.exists()


def test_a_scan_is_named(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    files = files_in(tmp_path, corpus=write_pdf(tmp_path / "scan.pdf", [""] * 5))
    main(["curate", str(files["file"]), f"--corpus={files['corpus']}", f"--out={tmp_path / 'out.jsonl'}"])
    assert f"no search can check: 1. The first: {files['corpus']}" in capsys.readouterr().err


def test_an_output_that_cannot_be_written_is_refused_before_the_model_is_asked(tmp_path, capsys):
    files = files_in(tmp_path, HARD)
    command = ["curate", files["file"], "--corpus", files["corpus"], "--out", files["file"] / "out.jsonl"]
    with endpoint(lambda prompt: '{"text": "no idea"}') as (url, requests):
        assert str(files["file"]) in refusal(capsys, *command, "--model=scripted", f"--model-url={url}")
    assert not requests
