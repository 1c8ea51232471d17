"""The `saltus` command. Each subcommand is a thin module that imports its heavy parts only when run."""

import errno
import logging
import os
import signal
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError

from saltus import __version__
from saltus.cli.audit import audit
from saltus.cli.check_env import check_env
from saltus.cli.compare import compare
from saltus.cli.credit import credit
from saltus.cli.curate import curate
from saltus.cli.diagnose import diagnose
from saltus.cli.evaluate import evaluate
from saltus.cli.evolve import evolve
from saltus.cli.methods import methods
from saltus.cli.personalize import personalize
from saltus.cli.play import play
from saltus.cli.retriever import retriever
from saltus.cli.serve import serve
from saltus.cli.train import train
from saltus.cli.unlearn import unlearn
from saltus.cli.view import view
from saltus.errors import SaltusError

__all__ = ["main"]

app = App(
    name="saltus",
    help="Train language agents over many turns, and give each step the credit it earned.",
    version=__version__,
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
app.command(train)
app.command(evaluate, name="eval")
app.command(evolve)
app.command(check_env)
app.command(play)
app.command(curate)
app.command(serve)
app.command(diagnose)
app.command(audit)
app.command(compare)
app.command(credit)
app.command(view)
app.command(retriever)
app.command(personalize)
app.command(unlearn)
app.command(methods)


_REMEDIES: dict[int | None, str] = {
    errno.ENOSPC: "make room, and try again",
    errno.EDQUOT: "make room, and try again",
    errno.EROFS: "choose a place that can be written to",
    errno.EACCES: "change its permissions, or choose another place",
}


class _Notes(logging.Handler):
    """Prints to whatever standard error is at the time, which a progress bar may have taken over."""

    def emit(self, record: logging.LogRecord) -> None:
        print(
            ("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage(), file=sys.stderr
        )


def _explained(error: Exception) -> str:
    if not (isinstance(error, OSError) and error.strerror):
        return str(error)
    place, remedy = f"{error.filename}: " if error.filename else "", _REMEDIES.get(error.errno)
    return place + error.strerror + (f"; {remedy}" if remedy else "")


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. A user's mistake gives one line and exit status 2; SALTUS_DEBUG=1 adds the traceback."""
    logger, notes = logging.getLogger("saltus"), _Notes()
    logger.setLevel(logging.INFO)
    logger.addHandler(notes)
    try:
        app(arguments, exit_on_error=False, print_error=False)
    except BrokenPipeError:  # The reader has seen enough, as with `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (SaltusError, CycloptsError, OSError) as error:
        if os.environ.get("SALTUS_DEBUG"):
            raise
        print("saltus:", " ".join(_explained(error).splitlines()), file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt as stop:
        sys.exit(128 + getattr(stop, "signal", signal.SIGINT))
    finally:
        logger.removeHandler(notes)
