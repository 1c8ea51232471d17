"""Teaches a model some of TOFU's invented authors (Maini et al. 2024), and unlearns half by each method.

    python benchmarks/forgetting.py FOLDER --out DIR [--methods NAME...] [--first ROW] [--set key=value]...

FOLDER has forget.jsonl and retain.jsonl. The gain is the fall in loss that teaching
brought. The limit on utility is a tenth of the gain on the pairs that choose the strength.
"""

import argparse
import json
from pathlib import Path

from saltus import files
from saltus.adapt import pairs, unlearn
from saltus.adapt.fitting import run_phase
from saltus.adapt.unlearning.data import read_pairs, read_sets
from saltus.adapt.unlearning.losses import tokenize
from saltus.adapt.unlearning.recipe import Data
from saltus.engine import Engine
from saltus.engine.settings import ModelSettings
from saltus.parts import parse_assignments

METHODS = ("sku", "sku_near", "negation", "ascent", "door")
TEACHING = pairs.FineTuningSettings(epochs=8, batch=4, learning_rate=3e-3, schedule="linear")
REPORT = {"questions": 6, "reply_tokens": 24, "relearning_updates": 20}


def teach(model: ModelSettings, data: Data, out: Path) -> dict[str, float]:
    """Fine-tune the model on the data, and return each set's loss from before that."""
    file = out / "untaught.json"
    if not file.exists():
        engine, sets = Engine.load(model), read_sets(data, 0)
        named = {"forget": sets.forget, "forget, reworded": sets.reworded, "keep, trained on": sets.keep}
        named |= {"keep, choosing": sets.choosing, "keep, test": sets.test}
        losses = {
            name: pairs.mean_loss(engine, tokenize(engine, examples)) for name, examples in named.items()
        }
        calls = tokenize(engine, sets.forget + sets.keep + sets.choosing + sets.test)
        run_phase(engine.parameters, pairs.imitation("teaching", engine, calls, TEACHING, 0))
        with files.atomic(out / "taught") as scratch:
            engine.save(scratch)
        files.write_json(file, losses)
    return json.loads(file.read_text())


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--methods", nargs="+", default=METHODS)
    parser.add_argument("--model", default=ModelSettings().name)
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--first", type=int, default=0, help="the first row of each file")
    parser.add_argument("--pairs", type=int, default=40)
    parser.add_argument("--set", action="append", default=[])
    options = parser.parse_args(arguments)
    out, data = options.out, Data(forget=options.out / "forget.jsonl", keep=options.out / "retain.jsonl")
    for name in ("forget.jsonl", "retain.jsonl"):
        chosen = read_pairs(options.folder / name)[options.first :][: options.pairs]
        files.write_text(out / name, "".join(json.dumps(pair._asdict()) + "\n" for pair in chosen))
    untaught = teach(ModelSettings(name=options.model, top_layers=options.layers, lora_rank=32), data, out)

    columns = "Strength | Gone | Reworded | Kept | Kept, test | Gone after relearning | ROUGE-L"
    print(f"| | {columns} |\n{'|---' * 8}|")
    for method in options.methods:
        changes = {"model": {"name": out / "taught", "top_layers": options.layers}, "report": REPORT}
        changes |= {"data.forget": data.forget, "data.keep": data.keep, **parse_assignments(options.set)}
        file, report = out / "gain.json", out / Path(method).stem / "report.json"
        if not file.exists():
            engine = Engine.load(ModelSettings(name=str(out / "taught")), merge=True)
            taught = pairs.mean_loss(engine, tokenize(engine, read_sets(data, 0).choosing))
            files.write_json(file, untaught["keep, choosing"] - taught)
        if not report.exists():
            limit = {"choose.limit": json.loads(file.read_text()) / 10}
            unlearn(method, limit | changes, out=report.parent, resume=True, progress=True)
        print(row(method, json.loads(report.read_text()), untaught), flush=True)


def row(method: str, report: dict, untaught: dict[str, float]) -> str:
    before, after = report["before"], report["after"]

    def gone(*names: str) -> float:
        """The sets to keep have three, one and one fifths of the pairs."""
        sizes = {name: 3 if "trained" in name else 1 for name in names}
        rise = sum(size * (after[name]["loss"] - before[name]["loss"]) for name, size in sizes.items())
        return rise / sum(size * (untaught[name] - before[name]["loss"]) for name, size in sizes.items())

    relearning = report["relearning"]
    back = relearning["not taught again, before"] - relearning["not taught again, after"]
    shares = [gone("forget"), gone("forget, reworded")]
    shares += [1 - gone("keep, trained on", "keep, choosing", "keep, test"), 1 - gone("keep, test")]
    shares += [gone("forget") - back / (untaught["forget"] - before["forget"]["loss"])]
    rouge = f"{before['forget']['ROUGE-L']:.2f} to {after['forget']['ROUGE-L']:.2f}"
    return f"| `{method}` | {report['strength']:.2g} | {' | '.join(f'{s:.0%}' for s in shares)} | {rouge} |"


if __name__ == "__main__":
    main()
