"""Built programs on disk. The cache is disposable: whatever goes wrong with it costs only a rebuild."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

import platformdirs

MAX_BYTES = 1 << 29
_DIGEST = hashlib.sha256().digest_size


def folder() -> Path:
    return Path(os.environ.get("ONNX_EXEC_CACHE_DIR") or platformdirs.user_cache_dir("onnx_exec")) / "kernels"


def key(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def load(name: str) -> bytes | None:
    """An entry, if it is there, whole, and this user's own. Entries are machine code."""
    path = folder() / name
    try:
        with path.open("rb") as file:
            if hasattr(os, "getuid") and os.fstat(file.fileno()).st_uid != os.getuid():
                return None
            data = file.read()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        path.touch()
    return data[_DIGEST:] if _checksum(name, data[_DIGEST:]) == data[:_DIGEST] else None


def store(name: str, binary: bytes) -> None:
    with contextlib.suppress(OSError):
        _write(name, _checksum(name, binary) + binary)
        _trim()


def save_source(name: str, source: str) -> Path | None:
    """Keep a program's text for a bug report."""
    with contextlib.suppress(OSError):
        return _write(f"{name}.cl", source.encode())
    return None


def _checksum(name: str, binary: bytes) -> bytes:
    return hashlib.sha256(name.encode() + binary).digest()


def _write(name: str, data: bytes) -> Path:
    """Readers see the old entry or the new one, never a part."""
    folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=folder())
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
        return Path(temporary).replace(folder() / name)
    finally:
        Path(temporary).unlink(missing_ok=True)


def _trim() -> None:
    """Drop the entries that were used longest ago, down to the size limit."""
    total = 0
    for entry in sorted(os.scandir(folder()), key=lambda entry: -entry.stat().st_mtime):
        total += entry.stat().st_size
        if total > MAX_BYTES:
            os.unlink(entry.path)
