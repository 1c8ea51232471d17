"""The same batch through TRL's trainers and through Saltus gives the same loss and gradient."""

import copy
import functools
from dataclasses import replace

import numpy as np
import pytest
import torch
import trl
from datasets import Dataset
from support.models import gradient, make_engine, nudge, plain_scores, random_model, relative_error

from saltus import Call, Episode, Step
from saltus.credit import Credit
from saltus.methods.dpo.loss import preference
from saltus.methods.roserag.loss import odds_ratio
from saltus.objectives.objective import Objective, Term
from saltus.objectives.terms import clipped, imitation, kl

pytestmark = pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")

# A prompt, a chosen reply and a rejected one.
ROWS = [((11, 12, 13), (21, 22, 23, 24), (31, 32)), ((14, 15, 16, 17), (25, 26), (33, 34, 35))]
ADVANTAGES = [1.0, -0.7, 0.4, -1.3]


@functools.cache
def engine():
    made = make_engine(random_model())
    made.keep_reference()
    nudge(made, 0.01)
    return made


def policy():
    model = random_model()
    model.load_state_dict(engine().model.state_dict())
    return model


def trainer(kind, config, folder, row, given=None, **settings):
    args = config(str(folder), use_cpu=True, bf16=False, report_to=[], **settings)
    tokenizer = copy.deepcopy(engine().template.tokenizer)
    data = Dataset.from_list([row])
    return kind(policy(), args=args, train_dataset=data, processing_class=tokenizer, **given or {})


def calls(origin):
    return [Call(prompt, reply, origin * len(reply)) for prompt, *replies in ROWS for reply in replies]


def batch_of(calls, advantages=(1.0,) * 4):
    pairs = ({"pair": {"side": side, "gap": 1}} for side in ("chosen", "rejected") * 2)
    return [
        (
            Episode(str(index // 2), (Step("", "", calls=(call,)),), metadata=pair),
            Credit(np.array([advantage])),
        )
        for index, (call, pair, advantage) in enumerate(zip(calls, pairs, advantages, strict=True))
    ]


def padded(rows, value=0, side="right"):
    return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, value, side)


def assert_equal(objective, batch, loss, model):
    engine().model.zero_grad()
    metrics = objective.backward(engine(), batch)
    actual = torch.cat([weight.grad.flatten() for weight in engine().parameters.values()])
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4, abs=1e-6)
    assert relative_error(actual, gradient(loss, model.parameters())) < 1e-4
    return metrics


def test_sft(tmp_path):
    theirs = trainer(trl.SFTTrainer, trl.SFTConfig, tmp_path, {"input_ids": [1, 2]})
    rows = [
        {"input_ids": [*c.prompt, *c.reply], "labels": [-100] * len(c.prompt) + [*c.reply]}
        for c in calls("d")
    ]
    loss = theirs.compute_loss(theirs.model, theirs.data_collator(rows))
    assert_equal(Objective([Term(imitation)]), batch_of(calls("d")), loss, theirs.model)


PREFERRED = {"prompt": "a", "chosen": " b", "rejected": " c"}


@pytest.mark.parametrize(("kind", "per_token"), [("sigmoid", False), ("sigmoid_norm", True)])
def test_dpo(tmp_path, kind, per_token):
    given = {"ref_model": random_model()}
    theirs = trainer(trl.DPOTrainer, trl.DPOConfig, tmp_path, PREFERRED, given, beta=0.3, loss_type=[kind])
    rows = [
        dict(zip(["prompt_ids", "chosen_ids", "rejected_ids"], map(list, row), strict=True)) for row in ROWS
    ]
    loss = theirs.compute_loss(theirs.model, theirs.data_collator(rows))
    ours = Objective([Term(preference, 1.0, {"beta": 0.3, "per_token": per_token})])
    assert_equal(ours, batch_of(calls("d")), loss, theirs.model)


def test_orpo_differs_only_in_which_tokens_are_imitated(tmp_path):
    """TRL takes one mean over the chosen rows, prompts included; Saltus the mean of each reply's mean."""
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    theirs = trainer(ORPOTrainer, ORPOConfig, tmp_path, PREFERRED, beta=0.3, remove_unused_columns=False)
    inputs, chosen = {}, calls("d")[::2]
    for side, side_calls in {"chosen": chosen, "rejected": calls("d")[1::2]}.items():
        inputs[f"{side}_input_ids"] = ids = padded(c.prompt + c.reply for c in side_calls)
        inputs[f"{side}_attention_mask"] = (ids > 0).long()
        inputs[f"{side}_labels"] = padded(((-100,) * len(c.prompt) + c.reply for c in side_calls), -100)
    loss, model = theirs.get_batch_loss_metrics(theirs.model, inputs)[0], theirs.model
    rows = [Call(ids[:1], ids[1:], "d" * (len(ids) - 1)) for ids in (c.prompt + c.reply for c in chosen)]
    loss = loss + plain_scores(model, rows)[0].mean()
    loss = loss - sum(plain_scores(model, [call])[0].mean() for call in chosen) / 2
    assert_equal(Objective([Term(odds_ratio, 1.0, {"beta": 0.3})]), batch_of(calls("d")), loss, model)


@pytest.mark.parametrize(
    ("settings", "aggregation", "ours"),
    [
        ({"loss_type": "grpo"}, "episode_mean", {}),
        ({"loss_type": "dapo", "epsilon_high": 0.28}, "token_mean", {"clip_high": 0.28}),
        ({"loss_type": "bnpo", "delta": 1.4}, "token_mean", {"dual_clip": 1.4}),
        ({"loss_type": "dr_grpo"}, "episode_constant", {}),
        (
            {"loss_type": "cispo", "epsilon_high": 1.2},
            "token_mean",
            {"keep_gradient": True, "clip": 10, "clip_high": 0.2},
        ),
        ({"loss_type": "grpo", "importance_sampling_level": "sequence"}, "episode_mean", {"span": "episode"}),
    ],
    ids=["grpo", "dapo", "bnpo with a dual clip", "dr_grpo", "cispo", "gspo"],
)
def test_grpo_off_policy_with_a_kl_term(tmp_path, settings, aggregation, ours):
    given = {"reward_funcs": lambda completions, **others: [0.0] * len(completions)}
    shared = {"max_completion_length": 9, "temperature": 0.8, "use_bias_correction_kl": False}
    theirs = trainer(trl.GRPOTrainer, trl.GRPOConfig, tmp_path, {"prompt": "a"}, given, **shared, **settings)
    theirs.beta = 0.05  # Given any earlier, it would make TRL load a reference by name.
    played, reference = [replace(call, temperature=0.8) for call in calls("s")], random_model()
    shifts = [(0.5, 0.1, 0.4, -0.1), (-0.5, 0.6), (-0.4, 0.1), (-0.1, -0.6, -0.3)]
    for index, (call, shift) in enumerate(zip(played, shifts, strict=True)):
        old = plain_scores(theirs.model, [call])[0] - torch.tensor(shift)
        played[index] = replace(call, logprobs=tuple(old.tolist()))
    prompts, replies = padded((c.prompt for c in played), side="left"), padded(c.reply for c in played)
    inputs = {
        "prompt_ids": prompts,
        "prompt_mask": (prompts > 0).long(),
        "completion_ids": replies,
        "completion_mask": (replies > 0).long(),
        "advantages": torch.tensor(ADVANTAGES),
        "old_per_token_logps": padded(c.logprobs for c in played),
        "ref_per_token_logps": padded(plain_scores(reference, [c])[0].tolist() for c in played),
        "num_items_in_batch": (replies > 0).sum(),
    }
    loss = theirs.compute_loss(theirs.model.eval(), inputs)
    objective = Objective([Term(clipped, 1.0, ours), Term(kl, 0.05)], aggregation, length=9)
    assert assert_equal(objective, batch_of(played, ADVANTAGES), loss, theirs.model)["clipped"] > 0.2
