"""Signals from a judge. It sees what the agent saw and did, and never the rewards."""

from saltus.records import Episode, as_text


def transcript(episode: Episode) -> str:
    """Quoted line by line, so that no text in it can pass for a heading of ours."""

    def quoted(text: str) -> str:
        return "\n> ".join(text.splitlines())

    lines = [f"Instructions: {quoted(episode.system)}"] if episode.system else []
    for number, step in enumerate(episode.steps, start=1):
        lines += [f"Seen: {quoted(as_text(step.observation))}", f"Action {number}: {quoted(step.action)}"]
    if episode.final_observation is not None:
        lines.append(f"Seen: {quoted(as_text(episode.final_observation))}")
    return "\n".join(lines)
