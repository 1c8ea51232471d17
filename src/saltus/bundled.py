"""The bundled recipes, and where the manual describes them."""

import tomllib
from pathlib import Path
from typing import NamedTuple


def _recipes(*folders: str) -> dict[str, Path]:
    root = Path(__file__).parent / "recipes"
    return {path.stem: path for folder in folders for path in sorted((root / folder).glob("*.toml"))}


BUNDLED = _recipes(".")
FOR_COMMANDS = _recipes("personalize", "retriever", "unlearn")
"""Those of other commands than `train` and `evolve`. A folder is named after its command."""


class Topic(NamedTuple):
    title: str
    page: str
    names: str
    """Its recipes that have an `[about]` table, parted by spaces."""
    command: str = "train"
    kind: str = "method"
    """Or `variant`, a method at another size or on other data; or `environment`."""


ESTIMATORS = Topic("Credit", "credit", "")
"""Has each estimator that no other topic names."""
TOPICS = (
    ESTIMATORS,
    Topic("Objectives", "objectives", "dapo gspo cispo epo pgpo pivot pact single_turn_grpo"),
    Topic("Critics", "objectives", "gae ppo turn_ppo steppo st_ppo starpo_s archer sweet_rl ivo"),
    Topic("Imitation", "offline", "sft rft weighted_sft drift staged"),
    Topic("Preferences", "offline", "dpo dmpo diatool_dpo sdpo reverse_po roserag irepo refuel"),
    Topic(
        "Branching", "branching", "bellman_forks arpo aepo at2po branpo appo cbpo murphy rtpo feedback_retry"
    ),
    Topic("Hooks", "hooks", "t2po ergo early_stop"),
    Topic("Curricula", "curricula", "scaling_inter rc_grpo replay_arpo dtac"),
    Topic("Several agents", "roles", "agentflow matpo m_grpo jade magrpo omar eapo strategist"),
    Topic("Skills", "skills", "sage"),
    Topic("Long documents", "documents", "alden"),
    Topic("Improving text", "evolve", "polca memo prompt_replay ann", "evolve"),
    Topic("Improving text beside the weights", "evolve", "inspo slea_rl"),
    Topic("Adapting within a conversation", "personalize", "rosa rosa2"),
    Topic("An adapter for each user", "personalize", "oppu", "personalize train"),
    Topic("Retrieval", "retriever", "csplade logprob_echo", "retriever train"),
    Topic("Unlearning", "unlearn", "sku sku_near negation ascent door", "unlearn"),
    Topic("Variants", "skills", "sage_apps sage_appworld", kind="variant"),
    Topic("Variants", "documents", "alden_vision alden_7b", kind="variant"),
    Topic("Variants", "evolve", "polca_gsm8k polca_humaneval ann_gsm8k ann_humaneval", "evolve", "variant"),
    Topic("Variants", "personalize", "mailboxes oppu_7b", "personalize train", "variant"),
    Topic("Variants", "retriever", "csplade_1b csplade_8b", "retriever train", "variant"),
    Topic("Environments", "environments", "sokoban shop search", kind="environment"),
    Topic("Environments", "documents", "documents", kind="environment"),
    Topic("Environments", "sandbox", "apps code math", kind="environment"),
    Topic(
        "Environments",
        "adapters",
        "gymnasium textworld textworld_express scienceworld gem textarena openenv",
        kind="environment",
    ),
    Topic(
        "Environments",
        "benchmarks",
        "alfworld_small alfworld webshop appworld bfcl tau_bench",
        kind="environment",
    ),
)


def described() -> dict[str, dict[str, str]]:
    """The `[about]` table of each that has one."""
    paths = BUNDLED | FOR_COMMANDS
    recipes = {name: tomllib.loads(path.read_text(encoding="utf-8")) for name, path in paths.items()}
    return {name: recipe["about"] for name, recipe in recipes.items() if "about" in recipe}
