"""A collection whose questions share no word with their answers, so that only training can find them."""

import json
import random

from support.models import save_random_model

ANIMALS = ["fox", "hen", "owl", "bear", "wolf", "hare", "crow", "toad"]
YOUNG = ["kit", "chick", "owlet", "cub", "pup", "leveret", "fledgling", "tadpole"]
FILLER = ["the", "old", "little", "ran", "slept", "home", "far", "away"]
QUICK = {
    "model.name": "tiny-32x2",
    "encoder.idf": False,
    "adaptation.updates": 6,
    "train.updates": 6,
    "train.learning_rate": 5e-3,
}


def save_rows(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"_id": key, "text": text}) + "\n" for key, text in texts.items()))
    return path


def make_collection(folder):
    draw = random.Random(0)

    def sentence(word, length):
        words = draw.choices(FILLER, k=length)
        words.insert(draw.randint(1, length), word)
        return " ".join(words)

    save_rows(folder / "corpus.jsonl", {f"{name}#1": sentence(name, 5) for name in ANIMALS})
    queries = {}
    (folder / "qrels").mkdir()
    for split, count in {"train": 6, "dev": 1, "test": 3}.items():
        lines = ["query-id\tcorpus-id\tscore\n"]
        for name, young in list(zip(ANIMALS, YOUNG, strict=True)) * count:
            queries[key := f"q{len(queries)}"] = sentence(young, 2)
            lines.append(f"{key}\t{name}#1\t1\n")
        (folder / f"qrels/{split}.tsv").write_text("".join(lines))
    save_rows(folder / "queries.jsonl", queries)
    return folder


def save_model(folder, kind="llama", **changes):
    return save_random_model(folder, kind, ANIMALS + YOUNG + FILLER, **changes)
