"""Agents made of several roles."""

from saltus.parts import Part
from saltus.rollout.roles.advised import advised
from saltus.rollout.roles.agentflow import agentflow
from saltus.rollout.roles.consulting import consulting
from saltus.rollout.roles.delegating import delegating
from saltus.rollout.roles.jointly import jointly
from saltus.rollout.roles.self_play import self_play
from saltus.rollout.roles.workflows import workflows

BUILT_IN: dict[str, Part] = {
    agent.__name__: agent
    for agent in (agentflow, delegating, workflows, jointly, self_play, consulting, advised)
}
