"""A made-up collection, for trying a retriever with no data of your own."""

from random import Random

from saltus.retrieval.beir import Collection
from saltus.seeds import derive

CRAFTS = {"baker": "bread", "miller": "flour", "potter": "jugs", "smith": "nails", "weaver": "cloth"}
TOWNS = ("Ashby", "Burton", "Corby", "Dalton", "Elston", "Filey")


def generated_collection(count: int, seed: int) -> Collection:
    """`count` queries, each of which names a town and a product. Its document names the town and a trade."""
    rng = Random(derive(seed, "generated"))
    corpus = {f"{town}-{craft}": f"There is a {craft} in {town}." for town in TOWNS for craft in CRAFTS}
    queries, judgements = {}, {}
    for number in range(count):
        town, craft = rng.choice(TOWNS), rng.choice(list(CRAFTS))
        queries[f"q{number}"] = f"Who makes {CRAFTS[craft]} in {town}?"
        judgements[f"q{number}"] = {f"{town}-{craft}": 1}
    return Collection(corpus, queries, judgements)
