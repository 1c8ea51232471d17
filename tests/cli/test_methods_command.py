"""`saltus methods`, and what a method of another package gets from the commands."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.plugins import METHOD, installed
from support.runs import refusal

import saltus
from saltus import Episode, Step, logs
from saltus.cli import main
from saltus.cli.method_page import page
from saltus.report import catalogue
from saltus.report.viewer.method_scripts import default_estimators

RELEASED_KEYS = {
    *("name", "kind", "topic", "summary", "source", "reference", "needs", "not_run"),
    *("page", "command", "estimator", "settings", "signals"),
}


@pytest.fixture
def plugin(tmp_path):
    with installed(tmp_path, "tenfold", script=True) as folder:
        yield folder


@pytest.fixture
def log(tmp_path):
    logs.write(tmp_path / "log.jsonl", [Episode("t", (Step("s", go, float(go == "n")),), "x") for go in "ns"])
    return str(tmp_path / "log.jsonl")


@pytest.fixture
def printed(capsys):
    def run(*arguments):
        main(["methods", *arguments])
        return capsys.readouterr().out

    return run


@pytest.fixture
def listed(printed):
    return lambda *arguments: {row["name"]: row for row in json.loads(printed(*arguments, "--json"))}


def test_rows_keep_their_released_keys_and_gain_try(listed):
    rows = listed()
    assert all(row.keys() == RELEASED_KEYS | {"try"} for row in rows.values())
    kinds = {name: (rows[name]["kind"], rows[name]["command"]) for name in rows}
    assert (kinds["dapo"], kinds["sku"]) == (("method", "train"), ("method", "unlearn"))
    assert (kinds["polca_gsm8k"], kinds["alfworld"]) == (("variant", "evolve"), ("environment", "train"))
    assert (kinds["uniform"], rows["uniform"]["estimator"]) == (("method", None), True)
    assert rows["critic_lead"]["try"] == rows["archer"]["try"]
    assert (rows["igpo"]["signals"], rows["gigpo"]["settings"]["pool"]) == (["gain"], "episodes")


def test_the_list_is_by_topic_and_names_everything_once(plugin, printed, listed):
    text, rows = printed(), listed()
    assert "\nMultiples\n  tenfold            Ten times the reward\n" in text
    assert rows.keys() <= set(text.split())
    assert all(text.splitlines().count(row["topic"]) == 1 for row in rows.values())


def test_a_plugins_try_command_runs(plugin, listed, tmp_path, monkeypatch):
    [row] = listed("tenfold").values()
    assert row["try"][:2] == ["train", "tenfold"] and "agent.system=Go on." in row["try"]
    assert row["page"] == str(plugin / "README.md")
    monkeypatch.chdir(tmp_path)
    main(row["try"])
    assert list(tmp_path.glob("runs/*/summary.json"))


def test_an_estimator_alone_has_the_try_of_a_method_that_uses_it(tmp_path, listed):
    method = METHOD.replace("credit.NAME", "credit.inner").replace('method = "NAME"', 'method = "inner"')
    with installed(tmp_path, "outer", method=method):
        row = listed("inner")["inner"]
    assert (row["command"], row["topic"], row["try"][:2]) == (None, "Multiples", ["train", "outer"])


def test_a_page_has_the_readme_needs_settings_parts_and_try(plugin, printed):
    text = printed("tenfold")
    assert text.startswith("# Multiples\n\nAfter Quetelet.") and "- `expert`: an environment with" in text
    assert '```toml\n[credit]\nmethod = "tenfold"\nfactor = 10\n```' in text  # Nothing of the demo.
    assert "The reward times a factor." in text and "`factor = 10`, `offset = 0.0`" in text
    assert "saltus train tenfold --set model.name=tiny --set 'agent.system=Go on.'" in text


def test_a_terminal_gets_the_page_rendered(plugin, printed, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    text = printed("tenfold")
    assert "Quetelet" in text and "##" not in text and "```" not in text


def test_every_row_has_a_page_with_the_parts_of_its_stages_and_rules():
    pages = {row.name: page(row) for row in catalogue.rows()}
    assert "`[source.forks]` entropy_rise" in pages["arpo"] and "`[signals.gain]` gain" in pages["igpo"]
    assert "`[stages.prefer.select]` best_and_worst" in pages["staged"]
    assert "[rollout.roles.worker]" in pages["m_grpo"] and "`[agent]` delegating" in pages["m_grpo"]
    assert "`[objective.clipped]`" not in pages["dpo"]


def test_search_ignores_case_and_hyphens_and_reads_readmes(plugin, listed, capsys):
    assert list(listed("quetelet", "TIMES")) == ["tenfold"]
    assert next(iter(listed("M-GRPO"))) == "m_grpo"
    assert listed("quetelet", "zebra") == {}
    assert "did you mean 'tenfold'" in refusal(capsys, "methods", "tenfoldd")


def test_filters_follow_declarations_and_kinds(plugin, listed, capsys):
    critics = listed("--needs", "critic").keys()
    assert critics >= {"ppo", "turn_ppo", "archer", "omar"} and "gagpo" not in critics
    assert listed("--needs", "expert").keys() >= {"tenfold", "sft", "staged"}
    unaided = listed("--without", "expert").keys()
    assert unaided >= {"grpo", "rft"} and unaided.isdisjoint(["tenfold", "sft", "staged"])
    single = listed("--needs", "critic", "--without", "groups,agent").keys()
    assert "ppo" in single and single.isdisjoint(["starpo_s", "omar"])
    assert "m_grpo" in listed("grpo", "--needs", "roles") and "grpo" not in listed("grpo", "--needs", "roles")
    assert "did you mean 'expert'" in refusal(capsys, "methods", "--without", "exprt")


def test_a_need_follows_the_methods_settings(tmp_path, listed):
    with installed(tmp_path, "twofold", method=METHOD.replace("factor = 10", "factor = 2")):
        assert "twofold" in listed("--without", "expert")


def test_a_faulty_try_is_named(tmp_path, capsys):
    with installed(tmp_path, "unquoted", method=METHOD.replace("Go on.'", "Go on.")):
        assert "method.toml: about.try is no command line" in refusal(capsys, "methods")


@pytest.mark.parametrize(
    ("table", "beyond"), [("[signals.gain]", []), ("[objective.kl]\nweight = 0.1", ["objective"])]
)
def test_a_method_is_more_than_an_estimator_by_its_tables(tmp_path, log, capsys, table, beyond):
    with installed(tmp_path, "larger", method=METHOD.replace("[demo]", f"{table}\n[demo]")):
        assert catalogue.beyond_estimator("larger") == beyond
        main(["credit", log, "--method", "larger"])
    assert ("warning: Only the estimator of larger applies" in capsys.readouterr().err) == bool(beyond)


def test_a_plugin_can_be_shown_by_default(plugin):
    assert default_estimators() == ["tenfold", "salt", "gigpo", "bellman", "grpo"]


def test_without_a_methods_folder_the_list_and_the_viewer_work_and_need_no_torch(tmp_path, log):
    source = Path(saltus.__file__).parent
    shutil.copytree(source, tmp_path / "saltus", ignore=shutil.ignore_patterns("salt", "bellman*"))
    code = (
        "import sys; from saltus.cli import main; main(['methods']); main(['view', sys.argv[1]]); "
        "assert 'torch' not in sys.modules"
    )
    names = subprocess.check_output([sys.executable, "-c", code, log], cwd=tmp_path, text=True).split()
    report = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "gigpo" in names and "salt" not in names
    assert 'RULES.set("gigpo"' in report and "bellman" not in report
