"""Images as token ids, so that the token tree, the KV cache and a log tell two images apart.

Where a model has its placeholder token, a prompt has a negative id: part of the image's hash, and the token's
index in the image. A process-wide store on disk leads back from such an id to the image.
"""

import tempfile
import threading
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import TypeVar

from saltus import files
from saltus.engine.tree import Nodes
from saltus.errors import SaltusError
from saltus.records import Episode, Ids, Image, images_in

INDEX_BITS, KEY_BITS = 16, 47
Id = TypeVar("Id", int, Nodes)
_writing = threading.Lock()


def ids_of(key: int, count: int) -> Ids:
    if count > 2**INDEX_BITS:
        raise SaltusError(f"an image would take {count} tokens; make it smaller, or see model.image_options")
    return tuple(~(key << INDEX_BITS | index) for index in range(count))


def key_and_index(token: Id) -> tuple[Id, Id]:
    return ~token >> INDEX_BITS, ~token & 2**INDEX_BITS - 1


@cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    """Make the store's folder. It is on disk, since a long run sees more images than memory holds."""
    return tempfile.TemporaryDirectory(prefix="saltus-images-")


def add(image: Image) -> int:
    """Store an image, and return its key."""
    key = int(image.digest, 16) % 2**KEY_BITS
    with _writing:
        file = Path(_folder().name, str(key))
        if not file.exists():
            with files.atomic(file) as scratch:  # Or, after a full disk, it would look like another image.
                scratch.write_bytes(image.data)
        elif file.read_bytes() != image.data:
            raise SaltusError(f"the image {image.digest} has another's key, by rare chance; change a pixel")
    return key


def add_all(episodes: Iterable[Episode]) -> None:
    """Store the images of episodes that were read back from a file, so that their calls can be scored."""
    for step in (step for episode in episodes for step in episode.steps):
        for image in images_in(step.observation):
            add(image)


def find(key: int) -> bytes:
    file = Path(_folder().name, str(key))
    if not file.exists():
        raise SaltusError("a recorded prompt has an image that is in none of its episode's observations")
    return file.read_bytes()
