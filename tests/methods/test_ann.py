"""ANN: the file of teams, the forward pass, and the backward pass against scripted models."""

import json
import re
import tomllib

import pytest
from support.registered import BUNDLED
from support.scripted import fields, models, prompts_for, proposals_of, run, section

from saltus import SaltusError, logs
from saltus.methods.ann.network import as_toml, parse_network, read_network
from saltus.train import evaluate, evolve, train

TEAMS = """
[[layers]]
name = "plan"
goal = "Plan."
[[layers.teams]]
name = "one"
output = "planner"
nodes = [{ id = "planner", role = "Planner", prompt = "Think." }]

[[layers]]
name = "act"
goal = "Act."
[[layers.teams]]
name = "one"
output = "doer"
nodes = [{ id = "doer", role = "Doer", prompt = "Follow {{plan}}!", inputs = ["task", "plan"] }]
"""


def member(request):
    """Passes on the good words that it reads. A doer's skill is their number."""
    system, text = request["messages"][0]["content"], request["messages"][-1]["content"]
    if "Which team" in text:
        return max(re.findall(r"^(\w+): .*score ([\d.]+)", text, re.M), key=lambda pair: pair[1])[0]
    words = [word for word in ("alpha", "beta", "gamma") if word in system + text]
    return f"skill {len(words)}" if "Doer" in system else " ".join(["words", *words])


def node(name, prompt, *inputs, role="Helper"):
    return {"id": name, "role": role, "prompt": prompt, "inputs": inputs}


def revision(output, *nodes):
    return {"nodes": nodes, "output": [output], "description": "Changed."}


def recipe_with(tmp_path, text):
    (tmp_path / "teams.toml").write_text(text)
    return {"agent": {"name": "teams", "file": str(tmp_path / "teams.toml"), "instruction": ""}}


@pytest.mark.integration
def test_ann_keeps_only_well_formed_changes_that_gain_in_validation(tmp_path):
    revisions = iter(
        [
            revision(
                "doer", node("doer", "Go.", "agent2", role="Doer"), node("agent2", "Go.", "doer")
            ),  # A cycle.
            revision("doer", node("doer", "Follow {{plan}}!", "task", "plan", role="Doer")),  # The same.
            revision("doer", node("doer", "Try hard.", "task", "plan", role="Doer")),  # No better.
            revision("planner", node("planner", "Think alpha.", "task")),
            revision(
                "doer", node("agent2", "beta", "plan"), node("doer", "Go.", "task", "agent2", role="Doer")
            ),
            revision("planner", node("planner", "Use {{act}}.", "task")),  # A variable that is no input.
            revision("agent2", node("agent2", "alpha gamma", "task")),
        ]
    )

    def write(request):
        if fields(request) == {"critique", "layers"}:
            return json.dumps({"critique": "All is amiss.", "layers": ["plan", "act"]})
        local = {"note": f"Critique {len(prompts_for(writes, 'note'))}."}
        return json.dumps(local if fields(request) == {"note"} else next(revisions))

    with models(member, write) as (changes, _, writes):
        changes |= recipe_with(tmp_path, TEAMS) | {"evolve": {"method": "ann", "pool": 2}}
        result = run(folder := tmp_path / "run", changes, budget__rounds=7)
        assert evaluate(folder) == result.after
    assert result.proposals == {"kept": 3, "rejected": 1, "duplicate": 1, "invalid": 2}
    assert result.after.success > 0.7 > 0.25 > result.before.success
    assert (result.before.calls, result.after.calls) == (2, 5)
    plan, act = read_network(folder / "teams.toml").layers
    assert [[node.id for node in team.nodes] for team in plan.teams] == [["agent2"], ["planner"]]
    assert [team.name for team in plan.teams] == ["team3", "team2"] and act.best.nodes[0].inputs == (
        "task",
        "agent2",
    )
    local = prompts_for(writes, "note")
    assert [re.findall(r"## Team\nLayer (\w+)", prompt)[0] for prompt in local] == [
        "act",
        "act",
        "act",
        "plan",
        "act",
        "plan",
        "plan",
    ]
    assert all(
        section(prompt, "Critique of the whole") == "All is amiss." and "plan/" in prompt for prompt in local
    )
    recalled = re.findall(r"Critique (\d)\. \((\w+)\)", local[6])
    assert recalled == [("4", "accepted"), ("6", "rejected")]
    page = (folder / "report.html").read_text()
    assert "<ins>+ prompt = &#34;Think alpha.&#34;</ins>" in page and "Layer plan: Critique 4." in page
    assert proposals_of(folder)[-1]["score"] == plan.best.score


def test_ann_tries_a_layer_so_often_and_recalls_so_many_critiques(tmp_path):
    def write(request):
        if fields(request) == {"critique", "layers"}:
            return json.dumps({"critique": "All is amiss.", "layers": ["act"]})
        return json.dumps({"note": f"Critique {len(prompts_for(writes, 'note'))}."})  # And no revision.

    with models(member, write) as (changes, _, writes):
        changes |= recipe_with(tmp_path, TEAMS) | {"evolve": {"method": "ann", "attempts": 2, "momentum": 1}}
        run(tmp_path / "run", changes, budget__rounds=3, eval__tasks=2, eval__validation_tasks=2)
    assert len(prompts_for(writes, "layers")) == 2
    assert re.findall(r"Critique (\d)\. \(", prompts_for(writes, "note")[-1]) == ["2"]


def played(tmp_path, text, act, **agent):
    (tmp_path / "recipe.toml").write_text(
        '[env]\nname = "support.scripted:Noisy"\nturns = 2\n[eval]\ntasks = 1'
    )
    with models(act) as (changes, acts, _):
        changes |= recipe_with(tmp_path, text) | {f"agent.{key}": value for key, value in agent.items()}
        evaluate(tmp_path / "recipe.toml", changes, out=tmp_path / "out.jsonl")
    return logs.read(tmp_path / "out.jsonl")[0], [request["messages"][-1]["content"] for request in acts]


def test_inputs_flow_through_the_layers_as_text_and_later_turns_see_earlier_ones(tmp_path):
    episode, prompts = played(tmp_path, TEAMS, lambda request: r"{{task}} \1")
    first = episode.steps[0].observation
    assert prompts[:2] == [f"{first}\n\nThink.", f"{first}\n\nFollow {{{{task}}}} \\1!"]
    assert prompts[2] == f"{first}\n> {{{{task}}}} \\1\n{episode.steps[1].observation}\n\nThink."


POOL = """
vote_on = '\\d+'
[[layers]]
name = "act"
goal = "Act."
[[layers.teams]]
name = "weak"
score = 0.1
output = "a"
nodes = [{ id = "a", prompt = "say weak" }]
[[layers.teams]]
name = "jury"
score = 0.9
output = ["a", "b", "c", "d", "e"]
nodes = [
  { id = "a", prompt = "say nothing" }, { id = "b", prompt = "say nothing" }, { id = "c", prompt = "say 1" },
  { id = "d", prompt = "say 1 or 2" }, { id = "e", prompt = "say it is 2" },
]
"""


MADE = json.dumps(revision("agent2", node("agent2", "say fresh", "task")))


@pytest.mark.parametrize(
    ("chosen", "settings", "action"),
    [
        ("weak", {}, "weak"),
        ("no idea", {}, "1 or 2"),
        ("weak", {"select": "best"}, "1 or 2"),
        ("a new team", {}, "1 or 2"),
        ("a new team", {"invent": True}, "fresh"),
    ],
)
def test_a_team_is_picked_or_invented_and_votes(chosen, settings, action, tmp_path):
    def act(request):
        text = request["messages"][-1]["content"]
        return (
            MADE if "Adapt this" in text else chosen if "Which team" in text else text.rpartition("say ")[2]
        )

    assert played(tmp_path, POOL, act, **settings)[0].steps[0].action == action


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (
            '["task", "plan"]',
            '["task", "plan", "doer"]',
            "team one of act, its nodes form a cycle: doer -> doer",
        ),
        ('"Think." }', '"Think.", inputs = "act" }', "planner names act, which is not among task, planner"),
        ("{{plan}}", "{{ plans }}", "the prompt of doer names plans"),
        ('output = "doer"', 'output = "does"', "the output names does"),
        ('[{ id = "planner"', '[{ id = "idle" }, { id = "planner"', "nothing reads the node idle"),
        ('name = "act"', 'name = "plan"', "the name plan is taken"),
        ('role = "Doer"', 'rule = "Doer"', "layers.2.teams.1.nodes.1.rule: unknown key"),
        ('[[layers]]\nname = "plan"', 'vote_on = "("\n[[layers]]\nname = "plan"', "no regular expression"),
        ('[[layers]]\nname = "plan"', 'format = 2\n[[layers]]\nname = "plan"', "newer Saltus"),
        ('[[layers]]\nname = "plan"', 'format = "2"\n[[layers]]\nname = "plan"', "format: "),
        ('goal = "Act."', "goal = Act", "not valid TOML"),
    ],
)
def test_a_faulty_file_is_refused_by_its_fault(old, new, said):
    with pytest.raises(SaltusError, match=said):
        parse_network(TEAMS.replace(old, new))


@pytest.mark.parametrize("prompt", ['a """ b\\', "two\nlines\n", "cr\r\nlf", "\n\x00 é 😀"])
def test_any_prompt_is_written_and_read_back(prompt):
    network = parse_network(TEAMS.replace('"Think."', json.dumps(prompt, ensure_ascii=False)))
    assert parse_network(as_toml(network)) == network and network.layers[0].teams[0].nodes[0].prompt == prompt


def test_the_bundled_teams_are_well_formed():
    named = [tomllib.loads(path.read_text()).get("agent", {}).get("file") for path in BUNDLED.values()]
    assert [len(read_network(BUNDLED["ann"].parent / name).layers) for name in filter(None, named)] == [2] * 3


@pytest.mark.integration
def test_a_local_model_evolves_a_team_and_the_result_trains(tmp_path):
    small = {"model.name": "tiny", "rollout.reply_tokens": 4, "eval": {"tasks": 3, "validation_tasks": 2}}
    result = evolve("ann", small | {"budget.rounds": 6, "writer.text_chars": 8}, out=tmp_path / "run")
    replies = map(json.loads, (tmp_path / "run/replies.jsonl").read_text().splitlines())
    written = [json.loads(reply["answer"]["text"]) for reply in replies if reply["account"] == "writer"]
    assert sum("nodes" in form for form in written) == 6 == sum(result.proposals.values())
    assert evaluate(tmp_path / "run").tokens == result.after.tokens
    changes = {"train.updates": 1, "rollout": {"tasks": 1, "group_size": 4}, "agent.invent": True}
    train(result.result, changes | {"eval.temperature": 1}, out=tmp_path / "trained")
    calls = [c for e in logs.read(tmp_path / "trained") for step in e.steps for c in step.calls]
    designs = [call for call in calls if call.role.endswith("designer")]
    assert designs and not any(call.scored for call in designs) and any(call.scored for call in calls)


@pytest.mark.integration
def test_old_scores_are_not_trusted_and_edits_are_neither_lost_nor_overlooked(tmp_path):
    def write(request):
        better = revision("doer", node("doer", "alpha beta", "task", role="Doer"))
        return json.dumps({"critique": "No.", "layers": ["act"], "note": "No.", **better})

    stale = TEAMS.replace('output = "doer"', 'output = "doer"\nscore = 0.99')
    with models(member, write) as (changes, _, _):
        changes |= recipe_with(tmp_path, stale) | {
            "evolve.method": "ann",
            "agent.select": "best",
            "budget.rounds": 1,
        }
        first = run(folder := tmp_path / "run", changes)
        (folder / "teams.toml").write_text("mine")
        recipe_with(tmp_path, TEAMS.replace("Think.", "alpha beta gamma"))
        second = run(folder, changes, resume=True)
    assert first.before.success + 0.3 < first.after.success < second.before.success
    assert (folder / "teams-earlier-1.toml").read_text() == "mine"


def test_as_it_ships_a_planner_and_an_actor_play_any_task(tmp_path):
    (tmp_path / "recipe.toml").write_text(
        'method = "ann"\nenv.name = "support.scripted:Noisy"\neval.tasks = 1'
    )
    with models(lambda request: f"reply {len(acts)}") as (changes, acts, _):
        evaluate(tmp_path / "recipe.toml", changes, out=tmp_path / "out.jsonl")
    assert logs.read(tmp_path / "out.jsonl")[0].steps[0].action == "reply 2"
    assert "plan: reply 1" in acts[1]["messages"][-1]["content"] and "arithmetic" not in json.dumps(acts)
