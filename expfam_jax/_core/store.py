"""Compiled programs on disk. Whatever goes wrong here costs a compilation, and nothing more.

A file is a checksum, then a pickle. It is written under another name and renamed, so no process
sees part of one, and none needs a lock.
"""

import contextlib
import functools
import hashlib
import io
import logging
import os
import pickle
import re
import stat
from pathlib import Path
from typing import Any, NamedTuple

import jax
import platformdirs
from jax.experimental import serialize_executable

from expfam_jax._core import internals
from expfam_jax._core.identity import Identity, is_source_unchanged

VARIABLE = "EXPFAM_JAX_CACHE"
_OFF = ("off", "0", "false", "no", "none")
_MOST_BYTES = 2**28
# The folder may be one that holds other things, which are neither counted nor deleted.
_OURS = re.compile(r"[0-9a-f]{64}\.(program|[0-9a-f]{16}\.part)")

_log = logging.getLogger("expfam_jax")


class Code(NamedTuple):
    executable: Any
    """From the leaves of the arguments to those of the result."""
    outputs: Any
    """The structure of the result."""
    size: int


def folder() -> Path | None:
    """Where programs are kept, if anywhere."""
    chosen = os.environ.get(VARIABLE, "").strip()
    if chosen.lower() in _OFF:
        return None
    try:
        path = _absolute(chosen or platformdirs.user_cache_dir("expfam_jax", False))
        path.mkdir(0o700, parents=True, exist_ok=True)
        if _is_private(path.stat()):
            return path
        _report_once(
            f"Compiled programs are not kept in {path}, since another user owns it or can write "
            f"to it. Run `chmod 700` on it, or set {VARIABLE} to a folder of your own or to off.",
            logging.WARNING,
        )
    except (OSError, RuntimeError) as error:
        message = f"Compiled programs are not kept: {error}. Set {VARIABLE} to a folder, or to off."
        _report_once(message, logging.WARNING if chosen else logging.INFO)
    return None


def read(folder: Path, identity: Identity, device: Any) -> Code | None:
    path = folder / f"{identity.digest}.program"
    try:
        with open(path, "rb") as file:
            private = _is_private(os.fstat(file.fileno()))
            checksum, content = file.read(32), file.read()
        if not private or checksum != _checksum(identity, content):
            return None
        unpickler = pickle.Unpickler(io.BytesIO(content))
        serialized, inputs, results, structure = unpickler.load()
        internals.link(serialized)
        executable = serialize_executable.deserialize_and_load(
            serialized, inputs, results, backend=device.client, execution_devices=[device]
        )
        outputs = _Unpickler(structure, identity).load()
    except FileNotFoundError:
        return None
    except Exception as error:
        _log.info("Could not load %s: %s", path, error)
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # the time of its last use
    return Code(executable, outputs, len(content))


def write(folder: Path, identity: Identity, executable: Any, outputs: Any) -> int | None:
    """Returns the program's size, if it could be stored."""
    part = folder / f"{identity.digest}.{os.urandom(8).hex()}.part"
    try:
        _Pickler(structure := io.BytesIO(), identity).dump(outputs)
        content = pickle.dumps((*serialize_executable.serialize(executable), structure.getvalue()))
        if not is_source_unchanged():
            return None
        _make_room(folder, _MOST_BYTES - len(content) - 32)
        with open(part, "xb", opener=functools.partial(os.open, mode=0o600)) as file:
            file.write(_checksum(identity, content) + content)
        os.replace(part, folder / f"{identity.digest}.program")
    except Exception as error:
        _log.info("Could not store a program in %s: %s", folder, error)
        with contextlib.suppress(OSError):
            part.unlink()
        return None
    return len(content)


@functools.cache
def _absolute(name: str) -> Path:
    """It stays the same when the process changes its working directory."""
    return Path(name).expanduser().absolute()


def _make_room(folder: Path, allowed: int) -> None:
    """Delete the files that were unused for longest."""
    files = []
    for entry in os.scandir(folder):
        if _OURS.fullmatch(entry.name):
            with contextlib.suppress(FileNotFoundError):  # another process was quicker
                files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    for _, size, path in sorted(files, reverse=True):
        if (allowed := allowed - size) < 0:
            Path(path).unlink(missing_ok=True)


def _is_private(status: os.stat_result) -> bool:
    """Windows has no such bits, and keeps a user's own folders private by itself."""
    shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return os.name == "nt" or (status.st_uid == os.geteuid() and not shared)


def _checksum(identity: Identity, content: bytes) -> bytes:
    return hashlib.sha256(identity.digest.encode() + content).digest()


@functools.cache
def _report_once(message: str, level: int) -> None:
    _log.log(level, message)


class _Pickler(pickle.Pickler):
    """What the result has from the arguments, such as a column's name, is left out."""

    def __init__(self, file: io.BytesIO, identity: Identity) -> None:
        super().__init__(file)
        self._places = {id(part): i for i, part in enumerate(identity.parts)}

    def persistent_id(self, value: Any) -> int | None:
        plain = value is None or isinstance(value, int | tuple | list | jax.tree_util.PyTreeDef)
        return None if plain else self._places.get(id(value))


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, identity: Identity) -> None:
        super().__init__(io.BytesIO(content))
        self._parts = identity.parts

    def persistent_load(self, place: int) -> Any:
        return self._parts[place]
