"""Which tokens may follow the start of a reply that is constrained to choices."""

import random
from itertools import product

from saltus.engine.choices import allowed_after


def test_allowed_tokens_are_those_that_a_search_of_every_choice_finds():
    rng = random.Random(0)
    for _ in range(50):
        choices = tuple(tuple(rng.choices(range(3), k=rng.randrange(5))) for _ in range(rng.randrange(12)))
        for start in (start for length in range(5) for start in product(range(3), repeat=length)):
            longer = [choice for choice in choices if choice[: len(start)] == start and choice != start]
            assert allowed_after(choices, start) == tuple(sorted({choice[len(start)] for choice in longer}))
