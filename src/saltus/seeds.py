"""Seeds derived by name, so that no random stream depends on the order in which things happen."""

import hashlib


def derive(*names: object) -> int:
    """A seed below 2**31, the largest that every library takes, the same in every process."""
    return wide(*names) >> 33


def wide(*names: object) -> int:
    """A 64-bit seed, for streams so many that 31 bits would repeat."""
    digest = hashlib.blake2b("\0".join(map(str, names)).encode(errors="surrogatepass"), digest_size=8)
    return int.from_bytes(digest.digest(), "big")
