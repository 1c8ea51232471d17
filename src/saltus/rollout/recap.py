"""An agent with the prompt that published ALFWorld and WebShop results use."""

from pydantic import NonNegativeInt

from saltus.records import Content, joined
from saltus.rollout.game import Game
from saltus.rollout.policy import Policy

FORMAT_PROMPT = "Reason inside <think> </think> tags. Then give one action inside <action> </action> tags."


async def recap(env: Game, model: Policy, history: NonNegativeInt = 2) -> None:
    """Prompt anew at each step, with one message that holds the last `history` observations and actions.

    Earlier reasoning is left out. The choices are listed, but decoding is not constrained to them.
    """
    while not env.done:
        lines: list[Content] = [env.instructions or ""]
        taken = len(env.steps)
        for number, step in list(enumerate(env.steps, 1))[max(0, taken - history) :]:
            # A reply with no tags is all action, and two such could fill the prompt.
            action = f"\nYou did: {step.action[:200]}"
            lines.append(joined([f"At step {number} you saw: ", step.observation, action], ""))
        lines.append(joined([f"Now, at step {taken + 1}, you see: ", env.observation.content], ""))
        if env.observation.choices:
            lines.append("Possible actions:\n" + "\n".join(env.observation.choices))
        reply = await model.chat([{"role": "user", "content": joined([*lines, FORMAT_PROMPT], "\n\n")}])
        await env.step(reply.action)
