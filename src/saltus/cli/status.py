"""The exit status of a command that finished, though some of its episodes did not."""

from saltus.errors import SaltusError


def fail_if_broken(count: int) -> None:
    """Fail the command if any episode broke. Call it after printing the result."""
    if count:
        raise SaltusError(
            f"{count} episodes broke or could not be scored on any try, so the figures are lower bounds; "
            "each such episode's error names the cause"
        )
