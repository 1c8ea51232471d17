import json
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from support.games import Talk, calls_of, tokenizer_for, trl_template
from trainer_cases import Doors, by_place, by_token, counting, doors_tokenizer, manual_blocks
from trl import GRPOTrainer
from trl_runs import TOGETHER, arguments, make_trainer, weights_of

from saltus import SaltusError
from saltus.credit import Credit, estimator, normalisation
from saltus.engine.models.tiny import tiny_model
from saltus.envs import Outcome
from saltus.integrations.trl import SaltusGRPOTrainer, limits, task_dataset
from saltus.rollout import RolloutSettings, chat

pytestmark = pytest.mark.integration

FREE = partial(chat, use_choices=False, cut_off="send")


class Wordy:
    """Pays for the letter e, and goes on for as long as the replies have an even length."""

    instant = True

    def reset(self, task, seed):
        self.turns = 0
        return "go " * (1 + seed % 3)

    def step(self, action):
        self.turns += 1
        over = self.turns == 4 or len(action) % 2 == 1 or "<|" in action  # A role marker would be escaped.
        return "go left", action.count("e") + len(action) / 10, over


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch):
    monkeypatch.setenv("CI", "1")  # Otherwise TRL reports each new trainer to its makers.


def micro_batches(trainer):
    """Train, and give what TRL's loss was handed each time."""
    seen, loss = [], trainer._compute_loss
    trainer._compute_loss = lambda model, inputs: seen.append(inputs) or loss(model, inputs)
    trainer.train()
    return seen


def trained(batches):
    """For each row with a loss, its trained tokens and their advantages."""
    rows = []
    for batch in batches:
        masks = (batch["completion_mask"] * batch["tool_mask"]).bool()
        for ids, values, mask in zip(batch["completion_ids"], batch["advantages"], masks, strict=True):
            rows.append(list(zip(ids[mask].tolist(), values[mask].tolist(), strict=True)))
    return sorted(filter(None, rows))


def earned(episodes):
    rows = [
        [(c.reply[at], step.advantage) for step in episode.steps for c in step.calls for at in c.scored]
        for episode in episodes
    ]
    return sorted(rows)


def plain_trl(episodes, folder, **changes):
    """TRL's own trainer on the same episodes. It is told only their tokens and total rewards."""
    played = {"prompt_ids": [], "completion_ids": [], "env_mask": [], "logprobs": None}
    for episode in episodes:
        calls = calls_of(episode)
        start, whole = len(calls[0].prompt), calls[-1].prompt + calls[-1].reply
        replies = {len(call.prompt) + at for call in calls for at in range(len(call.reply))}
        played["prompt_ids"].append(list(whole[:start]))
        played["completion_ids"].append(list(whole[start:]))
        played["env_mask"].append([int(at in replies) for at in range(start, len(whole))])
    tokenizer = doors_tokenizer()
    return GRPOTrainer(
        tiny_model(tokenizer, 32, 1, seed=0),
        reward_funcs=lambda **_: [episode.reward for episode in episodes],
        args=arguments(folder, **changes),
        train_dataset=Dataset.from_dict({"prompt": [""] * 4}),
        processing_class=tokenizer,
        rollout_func=lambda prompts, trainer: played,
    )


def losses_of(trainer):
    found, step = [], trainer.training_step
    trainer.training_step = lambda *given: found.append(step(*given)) or found[-1]
    trainer.train()
    return torch.stack(found)


@pytest.mark.parametrize(
    "changes",
    [{}, {"loss_type": "grpo", "pad_to_multiple_of": 8}, {"loss_type": "dr_grpo", "num_iterations": 2}],
    ids=["dapo", "grpo", "dr_grpo"],
)
def test_with_grpo_the_loss_and_the_update_are_trls_own(tmp_path, monkeypatch, changes):
    # What TRL adds to a standard deviation.
    monkeypatch.setitem(normalisation.normalise.__kwdefaults__, "eps", 1e-4)
    changes = changes | {"optim": "sgd", "learning_rate": 0.3, "max_steps": changes.get("num_iterations", 1)}
    ours = make_trainer(tmp_path, Wordy, "grpo", agent=FREE, **changes)
    start, losses = weights_of(ours), losses_of(ours)
    theirs = plain_trl(ours.episodes, tmp_path, **changes)
    assert len({len(episode.steps) for episode in ours.episodes}) > 2 and losses.abs().max() > 0.01
    torch.testing.assert_close(losses, losses_of(theirs), rtol=0, atol=1e-6)
    assert (weights_of(ours) - weights_of(theirs)).norm() < 2e-5 * (weights_of(ours) - start).norm()


def test_the_guard_is_all_that_parts_grpo_from_trls_advantages(tmp_path):
    trainer = make_trainer(tmp_path, Wordy, "grpo", agent=FREE)
    trainer.train()
    ours = torch.tensor([episode.steps[0].advantage for episode in trainer.episodes]).view(4, 4)
    theirs = torch.tensor(list(trainer._logs["advantages"])).view(4, 4)
    spread = torch.tensor([episode.reward for episode in trainer.episodes]).view(4, 4).std(1, keepdim=True)
    assert not torch.allclose(ours, theirs, rtol=0, atol=1e-5)
    torch.testing.assert_close(ours * (spread + 1e-6) / (spread + 1e-4), theirs, rtol=0, atol=2e-6)


def test_each_token_gets_its_steps_advantage_in_micro_batches_of_uneven_width(tmp_path):
    trainer = make_trainer(tmp_path, Doors, by_place)
    batches = micro_batches(trainer)
    assert len({batch["completion_ids"].shape[1] for batch in batches}) > 1
    assert trained(batches) == earned(trainer.episodes)
    starts = [(episode.group_key, episode.seed) for episode in trainer.episodes]
    assert len(set(starts)) == 4 and starts == [start for start in starts[::4] for _ in range(4)]


def test_token_advantages_reach_their_tokens(tmp_path):
    trainer = make_trainer(tmp_path, Wordy, by_token, agent=FREE)
    found = trained(micro_batches(trainer))
    counted = [[(t, n) for c in calls_of(e) for n, t in enumerate(c.reply, 1)] for e in trainer.episodes]
    assert found == sorted(counted)


def test_didpo_is_given_its_offsets(tmp_path):
    trainer = make_trainer(tmp_path, Doors, "didpo")
    trainer.train()
    offsets = {call.text: call.signals["offsets"] for call in calls_of(*trainer.episodes)}
    assert offsets["left"] == (4, 4) and offsets["wait here"] == (4, 9, 9)


class Spelt(Doors):
    """Choices that part ways again after some forced tokens."""

    def __init__(self):
        super().__init__()
        self.choices = ("left", "right", "wait here a", "wait here go")


@pytest.mark.parametrize(("env", "agent"), [(Spelt, chat), (Wordy, FREE)], ids=["choices", "free"])
def test_trl_scores_the_distribution_that_was_sampled(tmp_path, env, agent):
    trainer = make_trainer(tmp_path, env, by_place, agent=agent, temperature=0.7, num_iterations=2)
    for batch in micro_batches(trainer):
        mask = (batch["completion_mask"] * batch["tool_mask"]).bool()
        sampled, scored = batch["sampling_per_token_logps"][mask], batch["old_per_token_logps"][mask]
        assert (sampled < 0).all()
        torch.testing.assert_close(scored, sampled, rtol=0, atol=1e-5)


def test_broken_episodes_bear_no_loss_and_count_in_no_denominator(tmp_path, caplog):
    trainer = make_trainer(tmp_path, partial(Doors, broken="wait here"), by_place)
    batches = micro_batches(trainer)
    whole = [episode for episode in trainer.episodes if not episode.broken]
    assert 0 < len(whole) < 16 and trained(batches) == earned(whole)
    assert batches[0]["num_items_in_batch"] == sum(len(call.scored) for call in calls_of(*whole))
    logged = trainer.state.log_history[0]
    assert logged["saltus/excluded"] == 16 - len(whole) and "ended in an error" in caplog.text
    assert logged["reward"] == pytest.approx(fmean(episode.reward for episode in whole))
    assert weights_of(trainer).isfinite().all()


def test_a_stray_role_marker_costs_only_the_rest_of_its_episode(tmp_path, caplog):
    trainer = make_trainer(tmp_path, Talk, by_place, agent=FREE, max_completion_length=6)
    found = trained(micro_batches(trainer))
    kept = []
    for episode in trainer.episodes:
        last = next((at for at, step in enumerate(episode.steps) if "<|" in step.calls[0].text), 2)
        kept.append(replace(episode, steps=episode.steps[: last + 1]))
    lost = 1 - len(calls_of(*kept)) / 48
    assert lost > 0 and found == earned(kept) and "rewrote a reply" in caplog.text
    assert trainer.state.log_history[0]["saltus/untrained_replies"] == pytest.approx(lost)


def test_the_estimators_memory_is_resumed_and_evaluation_leaves_it_alone(tmp_path):
    options = {"eval_dataset": task_dataset(Doors, "validation", 2)}
    changes = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps"}
    whole = make_trainer(tmp_path, Doors, counting, options, **changes)
    whole.train()
    resumed = make_trainer(tmp_path / "again", Doors, counting, options, **changes)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    saved = json.loads((tmp_path / "again/checkpoint-2/saltus_estimator.json").read_text())
    assert saved == {"progress": [0, 0.5]}
    assert torch.equal(weights_of(resumed), weights_of(whole))
    assert [line["eval_saltus/episodes"] for line in whole.state.log_history if "eval_loss" in line] == [8, 8]


def test_an_adapter_trains_under_gradient_checkpointing_with_a_kl_term(tmp_path):
    options = {"peft_config": LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")}
    trainer = make_trainer(
        tmp_path, Doors, "gigpo", options, gradient_checkpointing=True, bf16=True, beta=0.1, max_steps=2
    )
    trainer.train()
    assert trainer.state.log_history[1]["kl"] > 0


def rewriting_tokenizer():
    return {"processing_class": tokenizer_for(trl_template("qwen3"))}


def shouting_tokenizer():
    tokenizer = doors_tokenizer()
    shout = "{{ '!' if message.role == 'assistant' }}{{ message.content }}"
    tokenizer.chat_template = tokenizer.chat_template.replace("{{ message.content }}", shout)
    return {"processing_class": tokenizer}


async def thinker(env, model):
    await chat(env, model, reasoning_tokens=2, use_choices=False, cut_off="send")


class Mute(Talk):
    def step(self, action):
        return Outcome("", 1 / 0)


def weighted(group):
    return [Credit([1] * len(episode.steps), weights=[2] * len(episode.steps)) for episode in group]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"agent": partial(chat, history=0)}, "leaves out or changes part of the one before"),
        ({"env": Talk, "agent": thinker, "options": rewriting_tokenizer()}, "one row an episode"),
        ({"env": Talk, "agent": FREE, "options": shouting_tokenizer()}, r"\d+ of 48 replies follow one"),
        ({"agent": partial(chat, reasoning_tokens=2)}, "use_choices=False"),
        ({"method": "igpo"}, "needs the signal 'gain', which only `saltus train` computes"),
        ({"method": weighted}, "gives weights"),
        ({"env": Mute, "agent": FREE}, "all 16 episodes failed: the environment's step raised ZeroDivision"),
        ({"env": Doors()}, "pass the class"),
        ({"use_vllm": True}, "leave GRPOConfig.use_vllm at its default"),
        ({"top_p": 0.9}, "GRPOConfig.top_p"),
        ({"scale_rewards": "none"}, "GRPOConfig.scale_rewards"),
        ({"max_completion_length": None}, "positive numbers"),
        ({"options": {"reward_funcs": len}}, "leave out reward_funcs"),
        ({"options": {"rollout": RolloutSettings(group_size=4)}}, "set GRPOConfig.num_generations"),
        ({"options": {"rollout": RolloutSettings(context_tokens=3)}}, "no first prompt leaves room"),
        ({"options": {"train_dataset": Dataset.from_dict({"prompt": ["hi"] * 4})}}, "with task_dataset"),
    ],
)
def test_what_does_not_fit_is_refused(tmp_path, given, message):
    with pytest.raises(SaltusError, match=message):
        make_trainer(tmp_path, **{"env": Doors, "method": "grpo"} | given).train()


@pytest.mark.parametrize("plugin", ["fsdp_plugin", "deepspeed_plugin"])
def test_a_launcher_that_shards_the_model_is_refused(plugin):
    state = SimpleNamespace(**{plugin: SimpleNamespace(zero_stage=3)})
    with pytest.raises(SaltusError, match="launch without FSDP or ZeRO stage 3"):
        limits.check_whole_model(SimpleNamespace(state=state))


def test_a_signal_from_the_environment_will_do(tmp_path):
    class Informed(Doors):
        def step(self, action):
            outcome = super().step(action)
            outcome.signals["gain"] = outcome.reward
            return outcome

    trainer = make_trainer(tmp_path, Informed, "igpo", {"rollout": RolloutSettings(concurrency=3)})
    assert any(value for row in trained(micro_batches(trainer)) for _, value in row)


@pytest.mark.slow
def test_the_tiny_model_learns(tmp_path):
    trainer = make_trainer(tmp_path, Doors, estimator("gigpo", gamma=0.9), max_steps=60, num_generations=8)
    trainer.train()
    success = [line["saltus/success"] for line in trainer.state.log_history[:-1]]
    print(f"success {fmean(success[:5]):.2f} to {fmean(success[-5:]):.2f}")
    assert fmean(success[:5]) < 0.2 and fmean(success[-5:]) > 0.8


@pytest.mark.slow
def test_groups_that_span_two_processes_give_the_update_of_one(tmp_path):
    # Three groups of four, so the second is split. The processes meet through a file.
    script = str(Path(__file__).with_name("trl_runs.py"))
    shared = os.environ | {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    shared |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    shared["PYTHONPATH"] = os.pathsep.join(sys.path)
    workers = [
        subprocess.Popen([sys.executable, script, tmp_path], env=shared | {"RANK": n, "LOCAL_RANK": n})
        for n in "01"
    ]
    try:
        assert [worker.wait(timeout=240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    alone = make_trainer(tmp_path, Doors, "gigpo", **TOGETHER, gradient_accumulation_steps=6)
    start = weights_of(alone)
    alone.train()
    assert len({episode.reward for episode in alone.episodes[4:8]}) > 1
    apart = torch.load(tmp_path / "weights.pt") - weights_of(alone)
    assert apart.norm() < 1e-4 * (weights_of(alone) - start).norm()


@pytest.mark.slow
def test_the_manuals_example_trains(tmp_path, monkeypatch):
    tokenizer = doors_tokenizer()
    tokenizer.save_pretrained(tmp_path / "tiny")
    tiny_model(tokenizer, 32, 1, seed=0).save_pretrained(tmp_path / "tiny")
    [code] = manual_blocks("TRL", "python")
    code = code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "tiny")
    monkeypatch.chdir(tmp_path)
    exec(code.replace("max_steps=100", "max_steps=2, use_cpu=True, bf16=False"), names := {})
    assert isinstance(names["trainer"], SaltusGRPOTrainer) and names["trainer"].state.global_step == 2
