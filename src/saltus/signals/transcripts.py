"""Writes an episode as text for a judge, who sees the observations and actions, and never the rewards."""

from saltus.records import Episode, as_text


def transcript(episode: Episode) -> str:
    """Write the episode with its text quoted line by line, so that none of it can pass for a heading."""

    def quoted(text: str) -> str:
        return "\n> ".join(text.splitlines())

    lines = [f"Instructions: {quoted(episode.system)}"] if episode.system else []
    for number, step in enumerate(episode.steps, start=1):
        lines += [f"Seen: {quoted(as_text(step.observation))}", f"Action {number}: {quoted(step.action)}"]
    if episode.final_observation is not None:
        lines.append(f"Seen: {quoted(as_text(episode.final_observation))}")
    return "\n".join(lines)


def numbered_steps(episode: Episode) -> str:
    """Write the episode with its actions as "Step 1", "Step 2" and so on, so that a judge can name one."""
    lines = [episode.system or ""]
    for number, step in enumerate(episode.steps, start=1):
        lines += [f"Seen: {as_text(step.observation)}", f"Step {number}: {step.action}"]
    return "\n".join([*lines, f"Seen: {as_text(episode.final_observation or '')}"]).lstrip()


def step_numbers(episode: Episode) -> list[str]:
    """List the options of a question that asks for one of the episode's steps."""
    return [str(number) for number in range(1, len(episode.steps) + 1)]
