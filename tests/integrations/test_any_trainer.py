import subprocess
import sys

import numpy as np
import pytest
import torch
from trainer_cases import by_token, counting, manual_blocks

from saltus import Episode, SaltusError, Step
from saltus.credit import Context, estimator
from saltus.integrations import spread, step_advantages
from saltus.integrations.crediting import STATE_FILE, Creditor


def logged(*rewards, **more):
    steps = [{"observation": f"room {at}", "action": "go", "reward": r} for at, r in enumerate(rewards)]
    return {"task_id": "t", "steps": steps, **more}


def lists(arrays):
    return [array.tolist() for array in arrays]


def test_records_and_dicts_are_credited_together_in_order():
    record = Episode("t", (Step("room 0", "go", 4.0),))
    found = step_advantages(iter([logged(0, 1), logged(9, task_id="u"), record, logged(0, 0, 1)]), "dr_grpo")
    assert lists(found) == [[-1, -1], [0], [2], [-1, -1, -1]]


def test_a_trainers_own_types_are_read():
    first = logged(np.float32(1), torch.tensor(2.0), success=np.True_, task_id=np.int64(7))
    episodes = [first | {"steps": tuple(first["steps"])}, logged(1, task_id=7)]
    assert lists(step_advantages(episodes, "grpo", divide_by_std=False)) == [[1, 1], [-1]]


def test_nothing_is_left_out_without_a_warning(caplog):
    episodes = [logged(1, colour="red"), logged(0), logged(None, 5), logged(5, ending="error")]
    assert lists(step_advantages(episodes, "dr_grpo")) == [[0.5], [-0.5], [0, 0], [0]]
    assert "left out 2 of 4" in caplog.text and "unknown keys colour" in caplog.text
    step_advantages(episodes, by_token)
    assert "also gives token_advantages" in caplog.text


def test_a_context_carries_memory_between_batches():
    context = Context()
    assert [step_advantages([logged(1)], counting, context=context)[0][0] for _ in range(2)] == [1, 2]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (logged("much"), r"episodes\[1\]: steps\[0\].reward should be a number"),
        (logged(object()), r"episodes\[1\] should hold only JSON values"),
        ("task_id", r"episodes\[1\] should be an Episode or a dict, not str"),
    ],
)
def test_a_bad_episode_is_named(bad, message):
    with pytest.raises(SaltusError, match=message):
        step_advantages([logged(1), bad])


MASK = [[1, 1, 0, 1, 0], [0, 1, 0, 1, 1], [0, 0, 0, 0, 0]]
STEPS = [[0.5, -2], np.array([3, 4]), torch.tensor([7.0])]
TOKENS = [[0.5, 0.5, 0, -2, 0], [0, 3, 0, 4, 4], [0, 0, 0, 0, 0]]


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32])
def test_an_array_gives_an_array(dtype):
    found = spread(STEPS, np.array(MASK, dtype))
    assert found.dtype == np.float64 and found.tolist() == TOKENS


@pytest.mark.parametrize("dtype", [torch.bool, torch.long, torch.bfloat16])
def test_a_tensor_gives_a_tensor(dtype):
    found = spread(STEPS, torch.tensor(MASK, dtype=dtype))
    assert found.dtype == torch.float32 and found.tolist() == TOKENS


@pytest.mark.parametrize(
    ("steps", "mask", "message"),
    [
        (
            [[1], [1, 2]],
            np.array([[1, 0], [1, 1]]),
            "row 1 of the mask has 1 runs of ones, and its episode has 2",
        ),
        ([[1]], np.array([[1, 0, 1]]), "has 2 runs of ones"),
        ([[1]], np.array([1]), "needs a row for each of the 1 episodes"),
        ([[1]], np.ones((2, 2)), "needs a row for each"),
        ([[1]], np.array([[0.5]]), "only 1"),
        ([[1]], [[1]], "not list"),
        ([[None]], np.array([[1]]), "a finite number for each step"),
        ([1.0], np.array([[1]]), "a finite number for each step"),
        ([[1]], torch.nested.nested_tensor([torch.ones(1)], layout=torch.jagged), "pad it first"),
    ],
)
def test_a_mask_that_does_not_fit_is_refused(steps, mask, message):
    with pytest.raises(SaltusError, match=message):
        spread(steps, mask)


def test_the_manuals_example_runs_without_torch_trl_or_verl():
    [code] = manual_blocks("In another trainer", "python")
    check = "\nimport sys; assert not {'torch', 'trl', 'verl'} & set(sys.modules)"
    shown = subprocess.run([sys.executable, "-c", code + check], capture_output=True, text=True, check=True)
    assert [shown.stdout] == manual_blocks("In another trainer", "text")


@pytest.mark.parametrize("extra", ["trl", "verl"])
def test_a_missing_extra_names_its_install_command(extra):
    code = f"import sys; sys.modules['{extra}'] = None; import saltus.integrations.{extra}"
    last = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr.splitlines()[
        -1
    ]
    assert "SaltusError" in last and f"pip install '.[{extra}]'" in last


def test_a_reward_on_the_episode_is_refused_and_not_read_as_nothing():
    with pytest.raises(SaltusError, match="rewards belong on steps"):
        step_advantages([{"task_id": "t", "reward": 1, "steps": [{"observation": "s", "action": "a"}]}])


@pytest.mark.parametrize("text", ['{"cut', "[]"])
def test_a_damaged_memory_in_a_checkpoint_is_named(tmp_path, text):
    (tmp_path / STATE_FILE).write_text(text)
    with pytest.raises(SaltusError, match=f"{STATE_FILE} is damaged"):
        Creditor(estimator("bellman")).restore(tmp_path)
