from dataclasses import replace

import pytest
from support.credit_cases import advantages, flat, scored

from saltus import Episode, SaltusError, Step, logs
from saltus.cli import main
from saltus.credit import estimator
from saltus.toolcalls import ToolCall, read_calls, write_calls


def talk(reward, *turns):
    """Observations and actions in turn."""
    rewards = [0.0] * (len(turns) // 2 - 1) + [reward]
    return Episode("t", tuple(map(Step, turns[0::2], turns[1::2], rewards)), turns[-1])


def merged(group, keys):
    return estimator("salt", keys=keys, history=1)(group).metrics["merged"]


def test_tool_calls_are_written_and_read():
    calls = [ToolCall("find", {"who": "é\n)"}), ToolCall("think", "not { JSON")]
    assert read_calls(write_calls(calls)) == calls
    assert read_calls('So. <tool_call>\n{"name": "find", "arguments": {"a": 1}}</tool_call>') == [
        ("find", {"a": 1})
    ]
    assert not any(
        map(read_calls, ["", "Hello (really)", "f(x)", "f({})\nand text", "<tool_call>[]</tool_call>"])
    )


def test_tools_looks_past_the_conversation_which_keeps_its_episodes_credit():
    group = [
        talk(1, "Hi", "Who?", "Ann", "find({})", "found", "Sure?", "Yes", "pay({})", "paid", "Bye", "Bye"),
        talk(0, "Hello", "find({})", "found", "cancel({})", "gone"),
        talk(0.5, "Hey", "No.", "Oh"),
    ]
    assert merged(group, ()) == 0
    result = estimator("salt", keys="tools", base="dr_grpo")(group)
    assert [credit.advantages.tolist() for credit in result.credits] == [
        [0.5, 0, 0.5, 0.5, 0.5],
        [0, -0.5],
        [0],
    ]
    assert result.metrics["merged"] == result.metrics["changed"] == 2 / 8
    # The reward of the last, skipped turn reaches `pay` undiscounted.
    lead = advantages(group, "gigpo", keys="tools", gamma=0.5, divide_by_std=False)[0]
    assert lead == pytest.approx([0.5, 0.5 + 0.5 - 1 / 3, 0.5, 0.5 + 0.5, 0.5])
    assert advantages(group, "grpo", keys=["tools", "tools"]) == advantages(group, "grpo")


def test_arguments():
    same = ['f({"a": 1.0, "b": " New  York", "c": null})\ng({})', 'g({})\nf({"b": "new york", "a": 1})']
    group = [talk(0, "s", action, "t") for action in [*same, 'f({"a": 2, "b": "new york"})\ng({})']]
    assert (merged(group, ()), merged(group, "arguments")) == (0, 2 / 3)


def test_masks():
    def result(text):
        return talk(0, "s", "go", text)

    noisy = ["at 2024-05-15T15:00:00Z, call_8fK2x", "at 2025-01-02 09:10, ZFA04Y", "at 10:11:12, 1234567"]
    assert merged([*map(result, noisy), result("at noon, twelve")], "masks") == 3 / 4
    rooms = [result("room 1"), result("room 2")]
    assert (merged(rooms, "masks"), merged(rooms, {"name": "masks", "pattern": r"\d"})) == (0, 1)
    with pytest.raises(SaltusError, match=r"keys\.masks\.pattern"):
        merged(rooms, {"name": "masks", "pattern": "("})


def test_embeddings_join_texts_but_no_tool_calls():
    def by_first_letter(texts):
        return [[float(text[0] == letter) for letter in "hfs"] for text in texts]

    key = {"name": "embeddings", "encoder": by_first_letter}
    group = [talk(1, "hi", "sure", "fine", "f(1)", "so"), talk(0, "hello", "surely", "fab", "f(2)", "so")]
    assert merged(group, [key]) == 0.5 and flat(advantages(group, "salt", keys=key))[0] == 0


@pytest.mark.slow
def test_embeddings_with_the_real_encoder():
    said = ["I want to cancel my flight.", "I would like to cancel my flight.", "Where is my luggage?"]
    assert merged([talk(0, text, "Sure.", "Thanks.") for text in said], "embeddings") == 2 / 3


@pytest.mark.parametrize(
    ("keys", "first", "second"),
    [
        ("masks", 's3_upload({"a": 1})', 's3_delete({"a": 1})'),
        ("masks", 'f({"address1": "x"})', 'f({"address2": "x"})'),
        ("arguments", 'f({"code": "if a:\\n  b"})', 'f({"code": "if a:\\nb"})'),
        (
            "arguments",
            *(f'<tool_call>{{"name": "f", "parameters": {{"a": {n}}}}}</tool_call>' for n in (1, 2)),
        ),
    ],
)
def test_calls_that_differ_stay_apart(keys, first, second):
    assert merged([talk(0, "s", action, "ok") for action in (first, second)], keys) == 0


def test_a_key_that_skips_everything_says_so():
    assert (
        "skipped every step"
        in estimator("salt", keys="tools")([talk(r, "s", "go", "t") for r in (0, 1)]).notes[0]
    )


@pytest.mark.slow
def test_the_command_compares_all_keys(tmp_path, capsys):
    group = [
        talk(1, "Hi", "f({})", "ok", "g({})", "paid"),
        talk(0, "My bag is lost", "f({})", "ok", "h({})", "no"),
    ]
    logs.write(log := tmp_path / "log.jsonl", group)
    main(["credit", str(log), "--compare-keys"])
    rows = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert rows["exact"] == rows["embeddings"] == "merged steps 0.0%, changed steps 0.0%"
    assert rows["tools"] == rows["tools,arguments,embeddings"] == "merged steps 50.0%, changed steps 50.0%"


def test_keys_apply_to_any_method():
    group = [scored([reward]) for reward in (0, 1)]
    keyed = [replace(e, steps=(replace(e.steps[0], state=str(i)),)) for i, e in enumerate(group)]
    assert [estimator("gigpo", keys=keys)(keyed).metrics["merged"] for keys in ((), "observation")] == [0, 1]
    with pytest.raises(SaltusError, match="did you mean 'observation'"):
        estimator("gigpo", keys=["observations"])
    with pytest.raises(SaltusError, match="as many steps"):
        estimator("gigpo", keys=lambda group: group[1:])(keyed)
