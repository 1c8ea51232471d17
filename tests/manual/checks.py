"""Checks of a command that do not run it, and of a transcript."""

import re
import shlex
import tomllib

from cyclopts import MissingArgumentError
from manual.pages import ROOT

from saltus import __version__, registry
from saltus.cli import app

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
TARGETS = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
TAKES_A_RECIPE = r"saltus (?:train|eval|evolve|audit|compare|play|check-env|\w+ train) ([a-z]\w*)(?: |$)"


def saltus_arguments(command):
    """Those of `saltus ...` or of `... -m saltus ...`; None for another program."""
    match = re.search(r"(?:^|-m )saltus (.*)", command)
    return match and shlex.split(match[1])


def check_command(command, whole=True):
    """Prose may name a command without its arguments, and that is not `whole`."""
    if (arguments := saltus_arguments(command)) and arguments != ["--help"]:
        assert app.parse_commands(arguments)[0], f"no such command: {command}"
        try:
            app.parse_args(arguments, exit_on_error=False, print_error=False)
        except MissingArgumentError:
            assert not whole, f"an argument is missing: {command}"
    methods = ",".join(re.findall(r" method=([\w,]+)", command)).split(",")
    for recipe in filter(None, re.findall(TAKES_A_RECIPE, command) + methods):
        assert recipe in registry.entries(), f"no such recipe: {command}"
    for extras in re.findall(r"(?:\.|saltus)\[([\w,-]+)\]", command):
        assert set(extras.split(",")) <= EXTRAS.keys(), f"no such extra: {command}"
    for target in re.findall(r"^make (\S+)", command):
        assert target in TARGETS, f"no such target: {command}"
    for path in re.findall(r" ((?:benchmarks|examples|tests)/\S*)", command):
        assert (ROOT / path).exists(), f"no such file: {command}"
    for version in re.findall(r"saltus-([\d.]+)-", command):
        assert version == __version__, f"another version: {command}"


def check_transcript(piece):
    """Some task of the environment goes exactly so. Two spaces part an action from what it led to."""
    opening, *turns = piece.text.split("\n> ")
    actions, answers = zip(*(turn.split("  ", 1) for turn in turns), strict=True)
    env = registry.load("env", piece.subject)()

    def goes_so(task):
        first = env.reset(task, 0)
        first = getattr(first, "content", first)
        return opening.split() in (first.split(), f"{env.instructions} {first}".split()) and all(
            getattr(seen := env.step(action).observation, "content", seen).split() == answer.split()
            for action, answer in zip(actions, answers, strict=True)
        )

    tasks = (task for split in ("test", "validation", "train") for task in env.tasks(split))
    assert any(map(goes_so, tasks)), f"no game of {piece.subject} goes like this:\n{piece.text}"
