"""What must be said wherever a success rate is shown. It needs no torch, so the viewer can use it."""

from dataclasses import dataclass

from saltus.records import BROKEN


@dataclass(frozen=True)
class Caveats:
    """The fields of a `Tally` that qualify its success rate."""

    episodes: int
    endings: dict[str, int]
    seen_in_training: int | None = None
    only_seeds: bool = False

    def lines(self) -> list[str]:
        notes, broken = [], sum(self.endings.get(why, 0) for why in BROKEN)
        if crashed := self.endings.get("crashed"):
            notes.append(f"{crashed} made the agent or the environment raise or hang")
        if broken and self.episodes == sum(self.endings.values()):
            notes.append(f"a lower bound, since {broken} broke on every try")
        elif broken:  # A stored result may be over the unbroken episodes alone.
            notes.append(f"unreliable, since {broken} more broke and are left out")
        if self.seen_in_training:
            notes.append(f"{self.seen_in_training} open with a prompt also seen in training")
        if self.only_seeds:
            notes.append("the environment lists no tasks, so these are its training games under other seeds")
        return notes
