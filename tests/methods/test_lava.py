import json
import random
from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse
from support.credit_cases import advantages, flat, walk, wander, z
from support.shipped import shipped

from saltus import Episode, Step, logs
from saltus.cli import main
from saltus.credit import Context, assign, estimator
from saltus.methods.lava.features import BLOCK_SIZE, features
from saltus.methods.lava.ridge import Ridge


def errand(rng, task, is_told=True):
    """The second of six steps decides the reward, if the last is lucky. No two observations are alike."""
    wanted, took = f"thing{task}", rng.choice([f"thing{task}", f"other{task}"])
    texts = [f"bring {wanted}", "at the shelf", *[f"holding {took}" if is_told else "holding it"] * 4]
    actions = ["go", f"take {took}" if is_told else "take it", *rng.choices(["hum", "wait"], k=4)]
    rewards = [0.0] * 5 + [float(took == wanted and rng.random() < 0.9)]
    texts = [text if t == 0 else f"{text}, at {rng.random()}" for t, text in enumerate(texts)]
    return Episode(f"t{task}", tuple(map(Step, texts, actions, rewards)))


def errands(seed, tasks=24, size=4, **options):
    rng = random.Random(seed)
    return [errand(rng, 100 * seed + task, **options) for task in range(tasks) for _ in range(size)]


def detail(credits, name):
    return np.array([credit.details[name] for credit in credits])


@pytest.mark.parametrize("size", [4, 1])
def test_the_step_that_decided_gets_the_credit_though_no_state_repeats(size):
    batch = errands(0, 96 // size, size)
    assignment = shipped("lava").credit.estimator(batch)
    given = np.array([credit.advantages for credit in assignment.credits])
    took_it = np.array(["thing" in episode.steps[1].action for episode in batch])
    gaps = given[took_it].mean(0) - given[~took_it].mean(0)
    assert gaps[1] > 3 and abs(gaps[[0, 2, 3, 4, 5]]).max() < gaps[1] / 2
    assert assignment.metrics["merged"] == (1 / 6 if size > 1 else 0) and not assignment.notes


def test_where_the_text_tells_nothing_it_falls_back_on_the_returns():
    batch = errands(0, is_told=False)
    credits = estimator("lava", gamma=1)(batch).credits
    assert detail(credits, "lambda").min() > 0.9
    given, grpo = np.array([c.advantages for c in credits]), np.array(advantages(batch, "dr_grpo"))
    assert min(np.corrcoef(given[:, t], grpo[:, t])[0, 1] for t in range(6)) > 0.9


def test_a_groups_own_rewards_do_not_move_its_values():
    batch = errands(0)
    last = [replace(e, steps=(*e.steps[:-1], replace(e.steps[-1], reward=7.0))) for e in batch[:4]]
    before, after = (detail(estimator("lava")(b).credits, "value") for b in (batch, [*last, *batch[4:]]))
    assert after[:4] == pytest.approx(before[:4], abs=1e-12) and abs(after - before)[4:].max() > 0.1


def test_a_state_has_no_feature_of_what_came_after_it():
    states, actions = features([walk("S a X b Y c Z", 1), walk("S a X d W", 0)])
    assert not (states[[1]] != states[[4]]).nnz and (actions[[1]] != actions[[4]]).nnz


def test_a_long_episode_has_a_bounded_number_of_features_in_each_step():
    texts = [" ".join(f"w{t}x{i}" for i in range(2000)) for t in range(30)]
    states, _ = features([Episode("t", tuple(Step(text, text, 0.0) for text in texts))])
    assert 3 * BLOCK_SIZE < np.diff(states.indptr).max() <= 3 + 5 * BLOCK_SIZE


def test_earlier_updates_value_a_new_task_and_survive_a_checkpoint():
    estimate, context, group = estimator("lava"), Context(), errands(9, tasks=1, size=8)
    for seed in range(3):
        estimate(errands(seed), context)
    restored = Context(state=json.loads(json.dumps(context.state)))
    kept, read, fresh = (estimate(group, given).credits for given in (context, restored, Context()))
    assert flat(c.advantages for c in kept) == flat(c.advantages for c in read)
    took_it = np.array(["thing" in episode.steps[1].action for episode in group])
    values, predicted = detail(read, "value")[:, 2], detail(read, "predicted")[:, 1]
    assert values[took_it].min() > 0.5 > 0.2 > values[~took_it].max()
    assert predicted[took_it].min() > 0 > predicted[~took_it].max() and detail(read, "weight").min() > 1
    assert not detail(fresh, "value").any() and not detail(fresh, "predicted").any()


def test_a_group_alone_worked_by_hand():
    # With no other group V is 0, so lambda is 1 and GAE is the return: 1/2, 1; 0, 0; 0.
    group = [walk("S a X b W", 1), walk("S a X c L", 0), walk("S d L", 0)]
    by_turn = np.array([0, 0, 1 / 6, 1 / 2, 1 / 6])
    left = np.array([1 / 2, 1, 0, 0, 0]) - by_turn  # 1/2, 1; -1/6, -1/2; -1/6
    by_state = np.array([-1 / 9, -1 / 4, 1 / 9, 1 / 2, 1 / 9])
    expected = np.array(z(left - by_state)) * (5 / 4) ** 0.5
    assert flat(advantages(group, "lava", gamma=0.5)) == pytest.approx(expected.tolist())


def test_a_group_with_nothing_to_compare_gets_zero_beside_others():
    copies = [walk("S a X b W", 10, "same")] * 3
    answers = [walk(f"Q {answer} E", 0.3, "tied") for answer in "abc"]
    result = advantages([*copies, *answers, *wander(0)], "lava")
    assert set(flat(result[:6])) == {0} and all(flat(result[6:]))


@pytest.mark.parametrize("size", [4, 1])
@pytest.mark.parametrize("reward", [-1.0, 1.0])
def test_where_every_episode_pays_the_same_no_step_gets_credit(reward, size):
    def paid(episode, length):
        return replace(episode, steps=(*episode.steps[:length], replace(episode.steps[-1], reward=reward)))

    batch = [paid(episode, 2 + i % 3) for i, episode in enumerate(errands(0, size=size))]
    assert set(flat(advantages(batch, "lava"))) == {0}


def test_a_tied_group_gets_credit_only_if_a_better_reward_has_been_seen():
    estimate, context = estimator("lava"), Context()
    estimate(errands(0), context)
    for reward in (0, 1):
        tied = [replace(e, group="tied") for e in errands(1, tasks=1, size=16) if e.reward == reward]
        assert len(tied) > 1 and any(flat(c.advantages for c in estimate(tied, context).credits)) != reward


def test_the_scale_of_rewards_is_nothing():
    scaled = [replace(e, steps=tuple(replace(s, reward=1e-9 * s.reward) for s in e.steps)) for e in wander(1)]
    assert flat(advantages(scaled, "lava")) == pytest.approx(flat(advantages(wander(1), "lava")), abs=1e-6)


def test_the_ridge_is_the_closed_form_and_shrinks_toward_its_last_fit():
    rng, state, weights, evidence = np.random.default_rng(0), {}, np.zeros(5), np.zeros(5)
    for _ in range(2):
        x, y, rows = rng.normal(size=(30, 5)), rng.normal(size=30), rng.random((30, 2))
        model = Ridge(sparse.csr_array(x), rows, state, penalty=2, decay=0.5)
        model.fit(np.c_[y, y])
        model.save()
        fits = [
            weights
            + np.linalg.solve((x.T * w) @ x + np.diag(2 + evidence / 2), (x.T * w) @ (y - x @ weights))
            for w in rows.T
        ]
        assert model.predict() == pytest.approx(x @ np.transpose(fits), abs=1e-5)
        weights, evidence = fits[1], evidence / 2 + rows[:, 1] @ x**2


def test_the_command_writes_the_details_and_another_method_takes_them_away(tmp_path):
    first, second, third = (tmp_path / f"{name}.jsonl" for name in "abc")
    logs.write(first, batch := wander(0))
    main(["credit", str(first), "--method", "lava", "--out", str(second)])
    main(["credit", str(second), "--method", "grpo", "--out", str(third)])
    assert list(logs.read(second)) == (credited := assign(batch, "lava"))
    assert credited[0].steps[0].advantage_details["value"]
    assert list(logs.read(third)) == assign(credited, "grpo") == assign(batch, "grpo")
