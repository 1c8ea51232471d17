"""Run the targets under atheris, which steers by the coverage of Saltus's own code: `make fuzz`.

It goes on after a fault, and keeps one input for each place that raised. The next run tries those first, so
they stay until they are mended.
"""

import argparse
import logging
import multiprocessing
import random
import signal
import sys
import traceback
import warnings
from pathlib import Path

import atheris
from fuzz_mutations import mutated

ROOT = Path(__file__).resolve().parents[2]
SLOW = 3.0
"""Seconds of CPU time after which an input counts as a hang."""


class Hang(BaseException):
    pass


def _hang(*_):
    raise Hang


def fuzz(target, seeds, folder, seconds):
    corpus, faults = folder / "corpus", folder / "faults"
    for folder_to_make in (corpus, faults):
        folder_to_make.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)

    def run(data, seconds=SLOW):
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
            target(data)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            frames = traceback.extract_tb(error.__traceback__)
            ours = [
                frame
                for frame in frames
                if frame.name != "_hang" and Path(frame.filename).is_relative_to(ROOT)
            ]
            last = [frame for frame in ours if "site-packages" not in frame.filename][-1]
            path = faults / f"{type(error).__name__}-{Path(last.filename).stem}-{last.lineno}"
            if not path.exists():
                path.write_bytes(data)
                print(f"FAULT {path}: {error!a:.200}", flush=True)
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)

    def mutate(data, most, seed):
        rng = random.Random(seed)
        return mutated(data, seeds, rng)[:most] if rng.random() < 0.7 else atheris.Mutate(data, most)

    signal.signal(signal.SIGVTALRM, _hang)
    for seed in seeds:  # With no limit, since they pay for the imports.
        run(seed, 0)
    earlier = {path: path.read_bytes() for path in faults.iterdir()}
    for path, data in earlier.items():
        path.unlink()
        run(data)
    flags = [f"-max_total_time={seconds}", "-max_len=30000", f"-artifact_prefix={faults}/", "-verbosity=0"]
    flags += ["-print_final_stats=1", "-rss_limit_mb=4096", "-timeout=60"]
    atheris.Setup([sys.argv[0], str(corpus), *flags], run, custom_mutator=mutate)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help="all by default")
    parser.add_argument("--seconds", type=int, default=90, help="for each target")
    parser.add_argument("--out", type=Path, default=ROOT / "build/fuzz", help="for the corpus and the faults")
    given = parser.parse_args()
    out, failed = given.out.resolve(), []
    logging.disable()
    warnings.simplefilter("ignore")
    with atheris.instrument_imports(include=["saltus"]):
        from fuzz_targets import TARGETS, confined

        if not set(given.targets) <= TARGETS.keys():
            parser.error(f"choose from {', '.join(TARGETS)}")
        for name in given.targets or TARGETS:
            print(f"Fuzzing {name}", flush=True)
            with confined():  # libFuzzer ends its process, so each target gets one.
                arguments = (*TARGETS[name], out / name, given.seconds)
                child = multiprocessing.get_context("fork").Process(target=fuzz, args=arguments)
                child.start()
                child.join()
            if child.exitcode or any((out / name / "faults").iterdir()):
                failed.append(name)
    sys.exit(f"Faults in {', '.join(failed)}; the inputs are in {out}/*/faults" if failed else 0)


if __name__ == "__main__":
    main()
