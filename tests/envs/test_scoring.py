"""Each scorer against near misses and equal spellings."""

import json

import numpy as np
import pytest

from saltus import Task
from saltus.aio import run_sync
from saltus.engine.chat.tool_syntax import split_calls
from saltus.envs import Observation, Rewards, Toolbox, algebra
from saltus.envs.answers import mentions, score_answer
from saltus.envs.contract import as_details, as_observation
from saltus.envs.math import Math
from saltus.envs.rules import Rules
from saltus.envs.support.cases import comparable
from saltus.toolcalls import read_results


def is_paid(answer, reply, question="How many?"):
    env = Math(None)
    env.reset(Task("", {"question": question, "answer": answer}), 0)
    return env.step(reply).reward == 1


HEDGES = (
    *("not 6", "not equal to 6", "never 6", "anything but 6", "other than 6", ">= 6", "< 6", r"\leq 6"),
    *("x != 6", "x >= 6", r"x \neq 6", "≠ 6", "at most 6", "at least 6", "more than 6", "under 6", "up to 6"),
    *(
        "6 or more",
        "6 apples or fewer",
        "6 at most",
        "6+",
        "5 or 6",
        "6 or 7",
        "6 (or 7)",
        "6, 7, 8",
        "4, 5, 6",
    ),
    *("6 and 7", "5 and 6", "between 5 and 6", "6 to 8", "5 to 6", "5-6", "6-7", "6; 7", "6 7", "maybe 6"),
    *("x = 5 or x = 6", "6. Or maybe 7", "6 is wrong", r"\pm 6", "negative 6", "6 million", "6k", "6x"),
    *(
        "6 squared",
        "6^2",
        "2^6",
        r"\sqrt{6}",
        "sqrt(6)",
        r"6\pi",
        r"\frac{\pi}{6}",
        "6:30",
        "1 + 6",
        "half of 6",
    ),
    *("6 1/2", r"6\frac{1}{2}", "6 and a half", "2 * 3", "66", "6.1", "0.6", "-6"),
)
SPELLINGS = (
    *(
        "6",
        "6.0",
        "06",
        "$6",
        "**6**",
        "6 apples",
        "6 for each",
        "6 more apples than Ann",
        "x = 6",
        "12/2",
        r"\frac{12}{2}",
    ),
    *("2 * 3 = 6", "about 6", "6°C", r"6 \text{ cm}", "6 or 12/2", "6!", "6e0"),
)
FORMS = ("The answer is {}", "#### {}", r"\boxed{{{}}}", "So it is {}.", "<answer>{}</answer>")


@pytest.mark.parametrize("form", FORMS)
def test_math_pays_only_for_the_one_number(form):
    assert [hedge for hedge in HEDGES if is_paid("6", form.format(hedge))] == []
    assert [same for same in SPELLINGS if not is_paid("6", form.format(same))] == []


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (
            "6",
            [
                *("#### six", "Those who do not play number 6.", "#### 6, since 8 - 2 = 6", "Not 5.\n#### 6"),
                *(r"5.8 rounds to \boxed{6}", "#### 2. Add them\nWe get 6", "\\boxed{6}\n#### 6.0"),
                *("The answer is:\n\\[\n\\boxed{6}\n\\]", r"\boxed{6 \text{ cm}^2}", r"\boxed{\sqrt{36}}"),
            ],
            [
                *(r"not \boxed{6}", r"\boxed{5} or \boxed{6}", r"\boxed{6} or 7", r"\boxed{5}, \boxed{6}"),
                *("#### 5\n#### 6", "I don't think the answer is 6", r"Of 6, \boxed{\pi}", "It isn't 6."),
                *("The answer is 6, but it could also be 7.", "Answer: 6 if it rains, otherwise 9"),
                *("The answer is 6. Wait, no, that is wrong, it's 7.", "Answer: 6\nor 7"),
            ],
        ),
        (
            "1.5",
            [r"\boxed{1\frac{1}{2}}", "#### 1 1/2", "#### 150%", "Answer: 1½", r"\boxed{\frac32}"],
            ["#### 11/2"],
        ),
        ("-0.5", [r"\boxed{-\frac{1}{2}}", r"\boxed{\frac{-1}{2}}"], [r"\boxed{\frac{1}{2}}"]),
        ("2000", [r"\boxed{2 \times 10^3}", "#### 2 thousand"], ["#### 2"]),
        ("23", [], ["#### 2**3"]),
        ("5 pm", ["#### 5", "#### 5 PM"], ["#### 5 am"]),
        ("B", ["The answer is (B).", r"\boxed{\text{B}}"], ["The answer is A or B", r"not \boxed{B}"]),
        (r"2\sqrt{2}", [r"\boxed{\sqrt{8}}", r"\boxed{2\sqrt2 \text{ cm}}"], [r"\boxed{2.83}", r"\boxed{2}"]),
        ("x^2+2x+1", [r"\boxed{1+2x+x^2}", "#### (x+1)**2"], [r"\boxed{x^2+2x}", "#### not x^2+2x+1"]),
        ("1, 2", [r"\boxed{2, 1}", "#### x = 1 or x = 2"], [r"\boxed{1, 2, 3}", r"\boxed{1}"]),
        ("(1, 2)", [r"\boxed{\left(1, \frac{4}{2}\right)}"], [r"\boxed{(2, 1)}", r"\boxed{[1, 2)}"]),
        ("2:30", ["#### 2:30"], ["#### 4:60"]),
        ("Ada", ["#### ada"], ["#### daa"]),
    ],
)
def test_math_knows_equal_answers(answer, right, wrong):
    assert [reply for reply in [*right, *wrong] if is_paid(answer, reply)] == right


def test_math_pays_nothing_for_the_question_or_for_an_answer_that_never_ends(monkeypatch):
    assert not is_paid("x^2+2x+1", r"\boxed{(x+1)^2}", "Expand $(x + 1)^2$.")
    assert is_paid("6", "#### 6 million", "How many million?")
    monkeypatch.setattr(algebra, "SECONDS", 0.2)
    assert not is_paid(r"\sqrt{3}", r"\boxed{9^{9^{9^9}}}")
    monkeypatch.undo()
    assert is_paid(r"\sqrt{3}", r"\boxed{3^{1/2}}")


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        ("3.5", ["3.50", "$3.5"], ["35", "-3.5", "3 5", "> 3.5", "3.5 or 4"]),
        ("1,200", ["1200", "1200.0"], ["1.200", "12"]),
        ("12", [], ["1/2", "1-2"]),
        ("5 million", ["5 Million."], ["6 million", "more than 5 million"]),
        ("Ada Vell", ["«Ada Vell»", "Ada-Vell"], ["not Ada Vell", "Ada Vell or Bob", "it isn't Ada Vell"]),
        ("U.S. e-mail", ["US email"], []),
        ("C++", ["c++"], ["C", "C#"]),
        ("दिल", [], ["दाल"]),
    ],
)
def test_short_answers(reference, right, wrong):
    assert [min(score_answer(answer, [reference]).values()) for answer in right] == [1] * len(right)
    assert [max(score_answer(answer, [reference]).values()) for answer in wrong] == [0] * len(wrong)


def test_a_phrase_is_mentioned_whole_and_not_denied():
    assert mentions("It has\nSHIPPED.", "has shipped") and mentions("That is $1,200.00.", "1200")
    for text, phrase in [("It hasn't yet shipped", "shipped"), ("100", "10"), ("-10", "10"), ("1.10", "10")]:
        assert not mentions(text, phrase)


@pytest.mark.parametrize(
    ("reply", "kept"), [("Big! New; red", 3), ("not big, new, red", 2), ("big small", 0)]
)
def test_rules(reply, kept):
    (env := Rules()).reset(Task("Ann bag big new red"), 0)
    assert env.step(reply).reward == kept / 3


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"$ref": "#/$defs/Size"}, "40", "40"),
        ({"anyOf": [{"$ref": "#/$defs/Size"}, {"type": "null"}]}, "None", None),
        ({"allOf": [{"$ref": "#/$defs/Loop"}]}, "true", "true"),
        ({"enum": ["1", "2"]}, "3", "3"),
        ({"enum": [1, "two"]}, "1", 1),
        ({"const": "7"}, "7", "7"),
        ({"type": ["integer", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": "string"}, "None", "None"),
        ({"type": "integer"}, "7.0", 7),
        ({"type": "boolean"}, " FALSE", False),
        ({"oneOf": [{"type": "array"}]}, "('a', None, True)", ["a", None, True]),
        ({"type": "object"}, "{'a': [1]}", {"a": [1]}),
        ({"type": "array"}, "{1, 2}", "{1, 2}"),
    ],
)
def test_an_argument_in_tags_gets_its_schemas_type(schema, text, value):
    definitions = {"Size": {"type": "string", "enum": ["38", "40"]}}
    definitions["Loop"] = {"anyOf": [{"$ref": "#/$defs/Loop"}, {"type": "string"}]}
    tools = [{"name": "f", "parameters": {"properties": {"a": schema}, "$defs": definitions}}]
    [call] = split_calls(f"<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>", tools)[1]
    assert repr(call.arguments["a"]) == repr(value)


def test_numpy_values_are_values():
    def count() -> dict:
        return {"n": np.int64(5), "all": np.arange(2000), np.int64(1): np.bool_(True)}

    plain = {"n": 5, "all": list(range(2000)), "1": True}
    shown = run_sync(Toolbox(count, result_chars=10**5).run("count({})")).observation.content
    assert json.loads(read_results(shown)[0][0]) == as_details(count()) == comparable(count()) == plain
    assert as_observation(Observation("", np.array(["a", "b"]))).choices == ("a", "b")
    rewards = Rewards(right=(np.float32(0.5), lambda _: np.bool_(True)))
    assert run_sync(rewards.finish("", "", success=True)).reward == 0.5


def test_a_state_is_compared_without_rounding_errors():
    assert comparable({"a": 0.1 + 0.2}) == comparable({"a": 0.3}) != comparable({"a": 0.3001})
