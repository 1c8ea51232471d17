import math

import pytest
import torch
from support.models import random_model

from saltus.adapt.recipe import read_recipe
from saltus.adapt.retriever.recipe import RetrieverRecipe
from saltus.engine.models.tiny import tiny_tokenizer
from saltus.retrieval.encoder import Encoder
from saltus.retrieval.settings import Compute


def test_a_term_counts_only_where_it_has_over_five_percent():
    # Whatever the text, the logits are 20 + log p, with these probabilities.
    probabilities = torch.tensor([0.6, 0.3, 0.04, *[0.06 / 297] * 297])
    weights = {}
    for name in ("logprob_echo", "csplade"):
        settings = read_recipe(RetrieverRecipe, name, {}).encoder
        encoder = Encoder(random_model(), tiny_tokenizer(), settings, Compute(device="cpu"))
        encoder.network.head.logits = lambda hidden: (20 + probabilities.log()).repeat(len(hidden), 1)
        weights[name] = encoder.documents(["abc"]).toarray()[0]
    expected = [math.log(4 + math.log(0.6)), math.log(4 + math.log(0.3)), *[0] * 298]
    assert weights["logprob_echo"] == pytest.approx(expected, abs=1e-4)
    assert weights["csplade"].min() > 2
