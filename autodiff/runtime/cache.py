"""The disk cache of machine code.

An entry is returned only if it is whole, was stored under this key, and nobody but this user could have written it.
Every failure is a miss, so a damaged or unwritable cache costs only time.
"""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

MAX_BYTES = 256 * 2**20

# Entries are spread over this many folders, each with its share of the limit, so that a write lists only one of them.
_SHELVES = 16
_BLOCK_BYTES = 4096
_DIGEST_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    root = os.environ.get("AUTODIFF_CACHE_DIR") or platformdirs.user_cache_dir("autodiff-tape", appauthor=False)
    return Path(root, "machine-code")


def key(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def read(key: str) -> bytes | None:
    path = _path(key)
    try:
        with path.open("rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            digest, content = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    if digest != _digest(key, content):
        return None
    with suppress(OSError):
        os.utime(path)  # Eviction goes by last use.
    return content


def write(key: str, content: bytes) -> None:
    path = _path(key)
    with suppress(OSError):
        for folder in (path.parent.parent, path.parent):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # If this write is cut short, its temporary file is evicted in time like any entry.
        descriptor, temporary = tempfile.mkstemp(dir=path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(_digest(key, content) + content)
            os.replace(temporary, path)
        finally:
            _evict(path.parent)


def _path(key: str) -> Path:
    return directory() / f"{int(key, 16) % _SHELVES:x}" / key


def _digest(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _is_private(status: os.stat_result) -> bool:
    # Windows has no such owner or mode; there the user's cache folder is private by its access list.
    return os.name == "nt" or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def _evict(shelf: Path) -> None:
    """Keep the most recently used files that fit the shelf's share of the limit."""
    with os.scandir(shelf) as listing:
        entries = sorted(listing, key=lambda entry: entry.stat().st_mtime_ns, reverse=True)
    total = 0
    for entry in entries:
        total += max(entry.stat().st_size, _BLOCK_BYTES)
        if total > MAX_BYTES // _SHELVES:
            os.unlink(entry)
