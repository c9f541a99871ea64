"""A size-limited key-value store in SQLite, private to the user, for encoder features."""

import sqlite3
import threading
import zlib
from pathlib import Path
from typing import Any

from nbrf_jax.files import get_private_cache_directory

MAX_CACHE_BYTES = 2 * 2**30
DATABASE_FILENAME = "features-2.sqlite"
LOCK_TIMEOUT_SECONDS = 5
# SQLITE_ERROR means an unexpected schema. Other errors, such as a full disk, leave the file valid.
_CORRUPTION_ERROR_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


class FeatureCache:
    """A thread-safe cache that commits each entry immediately, and never raises a database error.

    A corrupt entry is a cache miss, and a corrupt database is deleted and created again. After any
    other error, such as a lock timeout or a full disk, this instance stops using the database.
    """

    def __init__(self) -> None:
        directory = get_private_cache_directory("features")
        self._path = directory and directory / DATABASE_FILENAME  # None disables the cache
        self._connection: sqlite3.Connection | None = None
        self._lock = threading.Lock()

    def get(self, key: bytes) -> bytes | None:
        """Return the value of `key`, or None if it is missing or corrupt."""
        rows = self._execute("SELECT CAST(value AS BLOB) FROM entries WHERE key = ?", key)
        entry = (rows and rows[0][0]) or b""
        checksum, value = entry[:4], entry[4:]
        return value if checksum == _compute_checksum(key, value) else None

    def put(self, key: bytes, value: bytes) -> None:
        """Store `value` under `key`, and evict the oldest entries beyond `MAX_CACHE_BYTES`."""
        entry = _compute_checksum(key, value) + value
        self._execute("REPLACE INTO entries VALUES (?, ?)", key, entry)
        self._execute(
            "DELETE FROM entries WHERE (SELECT (page_count - freelist_count) * page_size > ? FROM "
            "pragma_page_count, pragma_freelist_count, pragma_page_size) "
            "AND rowid IN (SELECT rowid FROM entries ORDER BY rowid LIMIT 32)",
            MAX_CACHE_BYTES,
        )

    def close(self) -> None:
        """Close the database connection."""
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _execute(self, statement: str, *parameters: Any) -> list[Any]:
        """Return the rows of an SQL statement, or no rows if it fails."""
        with self._lock:
            if self._path is None:
                return []
            try:
                return self._connect(self._path).execute(statement, parameters).fetchall()
            except sqlite3.Error as error:
                self.close()
                is_corrupt = getattr(error, "sqlite_errorcode", 0) & 0xFF in _CORRUPTION_ERROR_CODES
                if not (is_corrupt and _try_delete(self._path)):
                    self._path = None
                return []

    def _connect(self, path: Path) -> sqlite3.Connection:
        if self._connection is None:
            self._connection = sqlite3.connect(
                path, timeout=LOCK_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
            )
            # fsync only protects against power loss, and the checksums detect that corruption.
            self._connection.executescript(
                "PRAGMA synchronous = OFF;"
                "CREATE TABLE IF NOT EXISTS entries (key BLOB UNIQUE, value BLOB);"
            )
        return self._connection


def _try_delete(path: Path) -> bool:
    try:
        path.unlink(missing_ok=True)
    except OSError:
        return False
    return True


def _compute_checksum(key: bytes, value: bytes) -> bytes:
    """Return a 4-byte CRC. SQLite validates its page structure, but not the stored values."""
    return zlib.crc32(value, zlib.crc32(key)).to_bytes(4)
