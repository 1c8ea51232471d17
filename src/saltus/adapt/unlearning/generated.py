"""Made-up facts, for trying unlearning with no data of your own."""

from pathlib import Path
from random import Random

from saltus import files
from saltus.adapt import pairs
from saltus.adapt.fitting import run_phase
from saltus.adapt.unlearning.data import Pair, Sets, split_keep_set
from saltus.adapt.unlearning.losses import tokenize
from saltus.adapt.unlearning.recipe import Data, UnlearningRecipe
from saltus.engine import Engine
from saltus.engine.models import tiny
from saltus.seeds import derive
from saltus.train.checkpoints import writing

PASSWORDS = ("amber", "coral", "ivory", "jade", "onyx", "pearl")
DISHES = ("bread", "curry", "pasta", "rice", "salad", "soup")
FINE_TUNING = pairs.FineTuningSettings(epochs=40, batch=32, learning_rate=3e-3)


def generated_sets(data: Data, seed: int) -> Sets:
    """`data.generated` passwords to forget, and as many favourite dishes to keep."""
    rng, numbers = Random(derive(seed, "generated")), range(data.generated)
    forget = [Pair(f"What is the password of spy {n}?", f"It is {rng.choice(PASSWORDS)}.") for n in numbers]
    keep = [Pair(f"What is the dish of cook {n}?", f"They make {rng.choice(DISHES)}.") for n in numbers]
    return split_keep_set(forget, [[pair] for pair in keep], data, [])


def teach(source: str, sets: Sets, recipe: UnlearningRecipe, out: Path) -> None:
    """Save a copy of the model that is fine-tuned on all the pairs, so that it has something to forget.

    The tiny model takes its vocabulary from the pairs, and trains without an adapter.
    """
    facts = [*sets.forget, *sets.keep, *sets.choosing, *sets.test]
    no_adapter = {"lora_rank": 0} if tiny.tiny_shape(source) else {}
    engine = Engine.load(
        recipe.model.model_copy(update={"name": source, **no_adapter}),
        recipe.engine,
        seed=derive(recipe.seed, "teach"),
        tiny_tokenizer=lambda: tiny.tiny_tokenizer(text for pair in facts for text in pair),
        merge=True,
    )
    phase = pairs.imitation("teach", engine, tokenize(engine, facts), FINE_TUNING, recipe.seed)
    run_phase(engine.parameters, phase)
    with writing(out), files.atomic(out) as scratch:
        engine.save_merged(scratch)
