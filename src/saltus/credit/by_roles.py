"""Credit for agents with several roles."""

from saltus.parts import Part

BY_ROLES: tuple[Part, ...] = ()
