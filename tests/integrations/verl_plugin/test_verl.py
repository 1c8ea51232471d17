import importlib
import inspect
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import verl
from trainer_cases import Doors, by_place, manual_blocks
from verl.trainer.ppo.v1 import PPOTrainerSync, get_trainer_cls
from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer, ReplayBufferAsync
from verl.workers.rollout.llm_server import LLMServerClient
from verl_runs import DOORS, Run, configure, write_doors
from verl_stand_ins import Server

from saltus import SaltusError
from saltus.envs.contract import as_outcome
from saltus.integrations import step_advantages
from saltus.integrations.verl.trainer import SaltusTrainer

WINDOWED = {"+saltus.agent.history": 0}


@pytest.fixture
def make(queue):
    write_doors()
    return lambda changes=None: Run(queue, DOORS | (changes or {}))


def trained(rows):
    """The tokens that bear a loss, each with its advantage."""
    masks = [row["response_mask"].bool() for row in rows]
    tokens, values = (
        torch.cat([row[name][mask] for row, mask in zip(rows, masks, strict=True)])
        for name in ("responses", "advantages")
    )
    return tokens.tolist(), values.tolist()


def assert_credited(update, method):
    episodes = [episode for episode, _ in update.episodes]
    for (episode, rows), advantages in zip(update.episodes, step_advantages(episodes, method), strict=True):
        replies = [step.calls[0].reply for step in episode.steps]
        tokens, values = trained(rows)
        assert tokens == [token for reply in replies for token in reply]
        assert values == pytest.approx(advantages.repeat(list(map(len, replies))).tolist(), abs=1e-6)
    for row in update.rows:
        assert not row["advantages"][row["response_mask"] == 0].any()
        assert torch.equal(row["returns"], row["advantages"])


def test_importing_verl_is_enough_for_a_ray_actor_to_find_both_names(registered_by_importing_verl):
    assert {"saltus_sync", "saltus"} <= registered_by_importing_verl


def test_a_plug_in_that_cannot_load_says_so_since_verl_does_not(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "transfer_queue", None)
    monkeypatch.delitem(sys.modules, "saltus.integrations.verl")
    importlib.reload(verl)
    assert "did not load" in caplog.text and "pip install '.[verl]'" in caplog.text


def test_the_trainer_is_synchronous_under_its_own_name():
    assert type(SaltusTrainer(configure(DOORS)).replay_buffer) is ReplayBuffer
    assert get_trainer_cls("sync") is PPOTrainerSync
    assert type(PPOTrainerSync(configure(DOORS)).replay_buffer) is ReplayBufferAsync  # The trap is there.


@pytest.mark.parametrize("method", ["trainer_cases:by_place", "gigpo", "salt"])
def test_with_full_history_each_reply_in_a_row_gets_its_steps_advantage(make, method):
    run = make({"+saltus.credit.method": method}).fit()
    [update] = run.updates
    assert len(update.episodes) == len(update.rows) == 16
    assert {len(episode.steps) for episode, _ in update.episodes} == {1, 2, 3}
    assert_credited(update, method)
    assert run.logged["saltus/groups"] == 4 and run.logged["saltus/excluded"] == 0
    assert len({(episode.group_key, episode.seed) for episode, _ in update.episodes}) == 4


def test_rows_are_those_that_the_server_was_asked_for(make):
    run = make({"actor_rollout_ref.rollout.temperature": 0.7, "+saltus.rollout.reply_tokens": 9}).fit()
    last_prompts = {name: prompt for name, prompt, _ in run.server.requests}
    rows = [rows[0]["input_ids"][: -len(e.steps[-1].calls[0].reply)] for e, rows in run.updates[0].episodes]
    assert sorted(row.tolist() for row in rows) == sorted(last_prompts.values())
    name, prompt, sampling = run.server.requests[0]
    assert (sampling["temperature"], sampling["max_tokens"], sampling["stop_token_ids"]) == (0.7, 9, [0])
    inspect.signature(LLMServerClient.generate).bind(None, name, prompt_ids=prompt, sampling_params=sampling)


def test_rows_that_verl_has_padded_and_reordered_find_their_steps(make):
    run = make(WINDOWED).fit()
    [update] = run.updates
    padding = [row for row, tag in zip(update.rows, update.tags, strict=True) if tag.get("is_padding")]
    assert padding and not any(row["advantages"].any() for row in padding)
    places = {id(row): place for place, row in enumerate(update.rows)}
    orders = [[places[id(row)] for row in rows] for _, rows in update.episodes]
    assert any(order != sorted(order) for order in orders)
    assert_credited(update, by_place)


def test_padding_that_copies_a_record_is_no_episode(make):
    run = make({"actor_rollout_ref.actor.ppo_mini_batch_size": 3}).fit()
    records = [row["extra_fields"].get("saltus_episode") for row in run.updates[0].rows]
    assert len(records) == 24 and all(records)
    assert run.logged["saltus/episodes"] == 16


def test_step_rewards_survive_although_verl_gives_every_row_the_last_score(make):
    won = [pair for pair in make(WINDOWED).fit().updates[0].episodes if pair[0].success]
    episode, rows = won[0]
    assert [row["rm_scores"].sum() for row in rows] == [1.5] * 3
    assert [step.reward for step in episode.steps] == [0.25, 0.25, 1.0]


@pytest.mark.parametrize("history", ["full", 0])
def test_grpo_gives_verls_own_advantages_and_counts_each_episode_once(make, monkeypatch, history):
    run, own = make({"+saltus.credit.method": "grpo", "+saltus.agent.history": history}), []
    compute = PPOTrainerSync._compute_advantage

    def spy(trainer, batch, metrics):
        batch = compute(trainer, batch, metrics)
        own.extend(run.queue.rows["train"][key]["advantages"] for key in batch.keys)
        return batch

    monkeypatch.setattr(PPOTrainerSync, "_compute_advantage", spy)
    ours = [row["advantages"] for row in run.fit().updates[0].rows]
    assert ours[0] is not own[0] and torch.cat(own).abs().max() > 1
    torch.testing.assert_close(torch.cat(ours), torch.cat(own), rtol=0, atol=1e-5)


def test_rollout_correction_is_kept_and_its_holes_move_no_advantage(make):
    correction = {"rollout_is": "token", "rollout_rs": "token_k1", "rollout_rs_threshold": "'0.5_2.0'"}
    changes = {f"algorithm.rollout_correction.{key}": value for key, value in correction.items()}
    run = make(changes | {"actor_rollout_ref.rollout.calculate_log_probs": True}).fit()
    for episode, [row] in run.updates[0].episodes:
        [advantages] = by_place([episode])
        whole = [a for a, step in zip(advantages, episode.steps, strict=True) for _ in step.calls[0].reply]
        assert trained([row])[1] == whole[1:]  # The first token is the one that the actor disagrees on.
        assert row["advantages"][0] == 0 and "rollout_is_weights" in row


def test_token_advantages_reach_their_tokens(make):
    run = make(WINDOWED | {"+saltus.credit.method": "trainer_cases:by_token"}).fit()
    for episode, rows in run.updates[0].episodes:
        assert trained(rows)[1] == [n + 1 for step in episode.steps for n in range(len(step.calls[0].reply))]


def test_a_broken_episode_is_not_taken_for_a_reward_of_zero(make, caplog):
    run = make({"+saltus.env.broken": "'wait here'", "+saltus.credit.method": "grpo"}).fit()
    [update] = run.updates
    assert 0 < run.logged["saltus/excluded"] == 16 - len(update.episodes)
    assert "the door is stuck" in caplog.text and not any(e.broken for e, _ in update.episodes)
    assert_credited(update, "grpo")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"token_ids": [], "stop_reason": "aborted"}, "aborted a reply"),
        ({"log_probs": [-1.0] * 9}, "9 logprobs"),
    ],
)
@pytest.mark.parametrize("lasts", [False, True])
def test_a_bad_reply_is_tried_again_and_costs_only_its_episode(make, caplog, fault, message, lasts):
    run = make({"actor_rollout_ref.rollout.calculate_log_probs": True})
    generate, prompts = run.server.generate, []

    async def spoil_the_first(*args, **kwargs):
        output = await generate(*args, **kwargs)
        prompts.append(list(kwargs["prompt_ids"]))
        is_spoiled = prompts[-1] == prompts[0] if lasts else len(prompts) == 1
        return output.model_copy(update=fault) if is_spoiled else output

    run.server.generate = spoil_the_first
    excluded = run.fit().logged["saltus/excluded"]
    assert excluded == prompts.count(prompts[0]) / 3 < 16 if lasts else excluded == 0
    assert (message in caplog.text) == lasts


def test_limits_end_an_episode_and_cut_no_row(make):
    limits = {"data.max_prompt_length": 22, "data.max_response_length": 10, "+saltus.rollout.reply_tokens": 2}
    [update] = make(limits).fit().updates
    assert {"context_length", "reply_length"} <= {episode.ending for episode, _ in update.episodes}
    assert max(len(rows[0]["input_ids"]) for _, rows in update.episodes) <= 32
    assert_credited(update, by_place)


def test_validation_reports_success(make):
    metrics = make(WINDOWED | {"trainer.test_freq": 1}).fit().logged
    assert 0 < metrics["val-aux/saltus/success/mean@1"] < 1


def test_a_validation_with_broken_episodes_gives_no_rate(make):
    metrics = make({"+saltus.env.broken": "left", "trainer.test_freq": 1}).fit().logged
    assert metrics["val-aux/saltus/excluded"] > 0 and "val-aux/saltus/success/mean@1" not in metrics


@pytest.mark.parametrize("named", [False, True])
def test_the_estimators_memory_is_resumed(make, named):
    changes = {"+saltus.credit.method": "trainer_cases:counting", "trainer.save_freq": 1}
    make(changes).fit()
    changes["trainer.total_training_steps"] = 2
    if named:
        Path("checkpoints").rename("moved")
        changes |= {"trainer.resume_mode": "resume_path", "trainer.resume_from_path": "moved/global_step_1"}
    run = make(changes).fit()
    [update] = run.updates
    assert set(trained(update.rows)[1]) == {2}
    assert run.trainer._creditor.state == {"progress": [0, 0.5]}


@pytest.mark.parametrize("lost", [0, -1])
def test_an_episode_that_has_lost_a_row_is_an_error(make, lost):
    run = make(WINDOWED)
    sample = run.trainer.replay_buffer.sample

    def lose_a_row(**given):
        batch, metrics = sample(**given)
        name = next(key for key in batch.keys if key.endswith("_2")).removesuffix("2")
        at = batch.keys.index(f"{name}{lost % 3}")
        keys, tags = (each[:at] + each[at + 1 :] for each in (batch.keys, batch.tags))
        return replace(batch, keys=keys, tags=tags), metrics

    run.trainer.replay_buffer.sample = lose_a_row
    with pytest.raises(SaltusError, match="not those that the Saltus agent loop writes"):
        run.fit()


def test_verls_stock_loop_records_no_steps_and_is_refused(make):
    run = make()
    generate, play = run.server.generate, run.generate_sequences

    async def lenient(request_id, prompt_ids, sampling_params, **_):
        sampling = sampling_params | {"max_tokens": 4}
        return await generate(request_id, prompt_ids=prompt_ids, sampling_params=sampling)

    async def pay(outputs, kwargs):
        outputs[-1].reward_score = 1.0

    run.config.actor_rollout_ref.rollout.agent.default_agent_loop = "tool_agent"
    run.server.generate, run.worker._compute_score = lenient, pay
    run.generate_sequences = lambda prompts: play(prompts.exclude("agent_name"))
    with pytest.raises(SaltusError, match="make the data with task_dataset"):
        run.fit()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"algorithm.adv_estimator": "gae"}, "set algorithm.adv_estimator=grpo"),
        ({"algorithm.use_kl_in_reward": True}, "use_kl_loss"),
        ({"algorithm.norm_adv_by_std_in_grpo": False}, "settings of its own"),
        ({"critic.enable": True}, "set critic.enable=False"),
        ({"reward.reward_model.enable": True}, "the environment gives the rewards"),
        ({"distillation.enabled": True}, "last row"),
        ({"actor_rollout_ref.rollout.enable_rollout_routing_replay": True}, "experts"),
        ({"actor_rollout_ref.model.mtp.enable_rollout": True}, "drafts"),
        ({key: None for key in DOORS if "saltus." in key}, "no saltus node"),
        ({"+saltus.credits.method": "salt"}, "did you mean 'saltus.credit'"),
        ({"+saltus.rollout": 3}, "saltus.rollout is a table"),
        ({"+saltus.credit.gamma": 0.9}, "credit.gamma"),
        ({"+saltus.rollout.max_turn": 3}, "did you mean 'max_turns'"),
        ({"+saltus.rollout.max_turns": 0}, "saltus.rollout.max_turns = 0 will not do"),
        ({"+saltus.rollout.group_size": 3}, "set actor_rollout_ref.rollout.n instead"),
    ],
)
def test_a_setting_that_does_not_fit_is_refused_at_the_start(changes, message):
    with pytest.raises(SaltusError, match=message):
        SaltusTrainer(configure(DOORS | changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"+saltus.agent.use_choices": True}, "set +saltus.agent.use_choices=false"),
        ({"+saltus.agent.reasoning_tokens": 4}, "do without stop and reasoning_tokens"),
        ({"+saltus.credit.method": "igpo"}, "needs the signal 'gain'"),
    ],
)
def test_what_the_agent_loop_refuses_is_logged_and_nothing_is_trained(make, caplog, changes, message):
    run = make(changes)
    with pytest.raises(RuntimeError, match="no materializable trajectories"):
        run.fit()
    assert message in caplog.text and not run.updates


def test_the_manuals_data_and_settings_run(queue):
    [code], [command] = manual_blocks("verl", "python"), manual_blocks("verl", "sh")
    exec(code, {})
    settings = dict(word.split("=") for word in shlex.split(command) if "=" in word)
    run = Run(queue, settings)
    moves, generate = iter(["down", "right", "left"] * 400), run.server.generate

    def wander(request_id, prompt_ids, sampling_params):
        sign = run.server.tokenizer.encode(f"go {next(moves)}")
        return generate(request_id, prompt_ids=prompt_ids + sign, sampling_params=sampling_params)

    run.server.generate = wander
    assert run.fit().logged["saltus/episodes"] == 32 and run.logged["saltus/merged"] > 0
    assert_credited(run.updates[0], "gigpo")


def test_being_cut_off_does_not_pay_where_steps_cost_something(make, monkeypatch):
    step = Doors.step

    def costly(env, action):
        return replace(as_outcome(step(env, action)), reward=-1.0, success=False)

    monkeypatch.setattr(Doors, "step", costly)
    generate = Server.generate

    async def sometimes_endless(server, name, **request):
        output = await generate(server, name, **request)
        if len(server.requests) % 5 == 0:
            output.token_ids = output.token_ids[:1] * request["sampling_params"]["max_tokens"]
            output.log_probs = output.log_probs and [-0.5] * len(output.token_ids)
        return output

    monkeypatch.setattr(Server, "generate", sometimes_endless)
    [update] = make({"+saltus.credit.method": "grpo", "+saltus.rollout.reply_tokens": 9}).fit().updates
    lowest = min(episode.reward for episode, _ in update.episodes)
    cut_off = [rows for e, rows in update.episodes if e.ending == "reply_length" and e.reward > lowest]
    assert cut_off and all(max(trained(rows)[1]) <= 0 for rows in cut_off)
