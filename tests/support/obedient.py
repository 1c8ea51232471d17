"""Training with an agent whose move is fixed by its prompt, so that only better text helps."""

from saltus.engine.chat.template import Template
from saltus.train import train
from support.scripted import Noisy, skill_of

TEMPLATES = []
"""Those that runs have made. The agent decodes its prompt with the last."""


async def obedient(env, model):
    while not env.done:
        await model.chat([{"role": "user", "content": env.observation.content}], choices=["yes", "no"])
        await env.step(f"skill {skill_of(TEMPLATES[-1].decode(env.calls[-1].prompt))}")


def trained(folder, changes, source, updates, resume=False):
    (recipe := folder.parent / "recipe.toml").write_text('deterministic = true\nmodel.name = "tiny"')
    base = {"env.name": Noisy, "agent.name": obedient, "writer": changes["writer"], "source": source}
    sizes = {
        "rollout": {"tasks": 16, "group_size": 2},
        "eval": {"tasks": 60, "every": 0},
        "train.updates": updates,
    }
    more = {key: value for key, value in changes.items() if "." in key}
    return train(recipe, base | sizes | more, out=folder, resume=resume)


def record_templates(monkeypatch):
    start = Template.__init__

    def recording(template, *arguments):
        start(template, *arguments)
        TEMPLATES.append(template)

    monkeypatch.setattr(Template, "__init__", recording)
