import pytest
from support.models import make_engine
from support.unlearning import FORGET, KEEP, OTHER_ANSWERS, Example

from saltus.adapt.unlearning.data import Pair
from saltus.adapt.unlearning.losses import Batch
from saltus.adapt.unlearning.recipe import Loss
from saltus.methods.sku import losses


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_it_learns_right_and_random_answers_and_maximises_the_kl(lora_rank, tmp_path, monkeypatch):
    example = Example("sku", lora_rank, tmp_path, monkeypatch)
    mismatched = example.cross_entropy([(pair.question, other) for pair in FORGET for other in OTHER_ANSWERS])
    example.assert_loss_is(2.5 * example.cross_entropy(FORGET) + 2.5 * mismatched - example.kl(KEEP))
    assert example.recipe.train.subtract


def test_every_question_gets_the_same_few_random_answers():
    forget_set = [Pair("?", f"code {number}") for number in range(6)]
    batch = Batch(make_engine(), Loss(mismatches=3), FORGET, KEEP, forget_set, seed=0)
    answers = [call.reply for call, _ in losses.mismatched(batch)]
    assert answers[:3] == answers[3:] and len(set(answers)) == 3
