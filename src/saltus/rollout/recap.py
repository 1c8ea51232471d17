"""The agent of published ALFWorld and WebShop results."""

from pydantic import NonNegativeInt

from saltus.records import Content, joined
from saltus.rollout.game import Game
from saltus.rollout.policy import Policy

ASK = "Reason inside <think> </think> tags. Then give one action inside <action> </action> tags."


async def recap(env: Game, model: Policy, history: NonNegativeInt = 2) -> None:
    """Ask afresh at each step, in one message that recalls the last `history` observations and actions.

    Earlier reasoning is left out. The choices are listed, and the reply is not confined to them.
    """
    while not env.done:
        lines: list[Content] = [env.instructions or ""]
        taken = len(env.steps)
        for number, step in list(enumerate(env.steps, 1))[max(0, taken - history) :]:
            # A reply with no tags is all action, and two such could fill the prompt.
            did = f"\nYou did: {step.action[:200]}"
            lines.append(joined([f"At step {number} you saw: ", step.observation, did], ""))
        lines.append(joined([f"Now, at step {taken + 1}, you see: ", env.observation.content], ""))
        if choices := env.observation.choices:
            lines.append("Possible actions:\n" + "\n".join(choices))
        reply = await model.chat([{"role": "user", "content": joined([*lines, ASK], "\n\n")}])
        await env.step(reply.action)
