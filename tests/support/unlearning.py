"""An unlearning method's loss, beside the same model run by plain `transformers`."""

import pytest
import torch

from saltus.adapt import pairs
from saltus.adapt.recipe import read_recipe
from saltus.adapt.unlearning.data import Pair
from saltus.adapt.unlearning.losses import Batch, backward
from saltus.adapt.unlearning.recipe import UnlearningRecipe
from saltus.engine import head
from support.models import gradient, make_engine, nudge, plain_scores, random_model, relative_error, twin

FORGET = [Pair("spy a?", "code 1"), Pair("spy b?", "code 2", safe="Ask b.")]
KEEP = [Pair("cook g?", "dish q"), Pair("x", "a longer one")]
OTHER_ANSWERS = ["code 9", "no"]
"""The answers of the whole forget set, as a term that samples from it sees them."""


class Example:
    """A model that has moved away from its original, and a method as it ships."""

    def __init__(self, method, lora_rank, tmp_path, monkeypatch):
        monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 300 * 5)
        self.recipe, model = read_recipe(UnlearningRecipe, method, {}), random_model()
        self.engine = make_engine(model, lora_rank=lora_rank, batch_tokens=24)
        self.original = twin(self.engine, model, tmp_path / "original")
        self.engine.keep_reference()
        nudge(self.engine, seed=1)
        self.trained = twin(self.engine, model, tmp_path / "trained")

    def logprobs(self, rows, reduce, model=None):
        """The mean or the sum of each answer's log-probabilities."""
        calls = [pairs.call_of(self.engine, *row[:2]) for row in rows]
        return torch.stack([reduce(plain_scores(model or self.trained, [call])[0]) for call in calls])

    def cross_entropy(self, rows, reduce=torch.mean):
        return -self.logprobs(rows, reduce).mean()

    def kl(self, rows):
        """KL(original || trained), averaged over the answers' tokens."""
        calls = [pairs.call_of(self.engine, *row[:2]) for row in rows]

        def distributions(model):
            logits = [
                model(torch.tensor([c.prompt + c.reply])).logits[0, len(c.prompt) - 1 : -1] for c in calls
            ]
            return torch.cat(logits).log_softmax(-1)

        trained, original = distributions(self.trained), distributions(self.original).detach()
        return torch.nn.functional.kl_div(trained, original, reduction="batchmean", log_target=True)

    def assert_loss_is(self, expected):
        """The method's loss has this value and this gradient."""
        forget_set = [Pair("?", answer) for answer in OTHER_ANSWERS]
        metrics = backward(Batch(self.engine, self.recipe.loss, FORGET, KEEP, forget_set, seed=0))
        assert metrics["loss"] == pytest.approx(expected.item(), rel=1e-4)
        weights = dict(self.trained.named_parameters())
        actual = torch.cat([weight.grad.flatten() for weight in self.engine.parameters.values()])
        assert (
            relative_error(actual, gradient(expected, [weights[name] for name in self.engine.parameters]))
            < 1e-4
        )
