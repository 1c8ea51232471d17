"""Finding a named model with one quick request. Left to itself, the hub's client retries for each file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

from saltus.errors import describe

CONFIG = "config.json"
TIMEOUT = 10.0
FROM_DISK: Mapping[str, Any] = {"local_files_only": True, "trust_remote_code": False}


class NotLoadable(ValueError):
    """A model cannot be loaded. The message has the cause and the fix, and the caller adds the name."""


def options_for(name: str) -> Mapping[str, Any]:
    """Choose the options for `from_pretrained`. What the hub does not give is read from the local cache."""
    if Path(name).is_dir():
        return FROM_DISK
    trouble = _ask_hub(name)
    if not trouble:
        return {**FROM_DISK, "local_files_only": False}
    if isinstance(try_to_load_from_cache(name, CONFIG), str):
        return FROM_DISK
    raise NotLoadable(trouble)


def _ask_hub(name: str) -> str | None:
    """Say why the hub does not give the model, or return `None` if it does."""
    try:
        get_hf_file_metadata(hf_hub_url(name, CONFIG), timeout=TIMEOUT)
    except errors.HFValidationError:
        raise NotLoadable("there is no such folder; give a model's, or a name like owner/model") from None
    except errors.GatedRepoError:
        return "it is gated; ask for access on its page, and run hf auth login"
    except errors.RepositoryNotFoundError:
        return "it is neither a folder nor on the hub; check the name, or for a private one run hf auth login"
    except errors.EntryNotFoundError:
        return f"the hub has no {CONFIG} for it; name a whole model in the format of transformers"
    except errors.OfflineModeIsEnabled:
        return "it is neither a folder nor in the cache; check the name, or unset HF_HUB_OFFLINE"
    except Exception as error:  # Which HTTP library raises depends on the client's release.
        return (
            f"it is neither a folder nor in the cache, and asking the hub failed ({describe(error):.100}); "
            "check the name and the network"
        )
    return None
