"""The plug-in that `import verl` loads: the agent loop `saltus` and the trainer `saltus_sync`."""

import logging

from saltus.errors import describe
from saltus.extras import require

require("verl", "verl")
try:
    require("verl", "transfer_queue")
    from saltus.integrations.verl import agent_loop, trainer  # noqa: F401 (they register themselves)
    from saltus.integrations.verl.dataset import task_dataset
except Exception as error:
    # verl skips a plug-in that fails, and says so only at debug level.
    logging.getLogger("saltus").warning("the Saltus plug-in for verl did not load (%s)", describe(error))
    raise

__all__ = ["task_dataset"]
