"""Writes a file or a folder whole or not at all, by way of a draft beside it."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from ..base.errors import InputError

DRAFT_PREFIX = ".partial-"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to. What is written there takes the place of `path` once it is complete and on the disk."""
    try:
        target = path.resolve()
        if target.exists() and not (target.is_file() or target.is_dir()):
            raise InputError(f"cannot write {path}: it is not a file")
        target.parent.mkdir(parents=True, exist_ok=True)
        beside = target if target.is_dir() else target.parent
        _remove_abandoned_drafts(beside)
        with TemporaryDirectory(dir=beside, prefix=DRAFT_PREFIX) as folder, _locked(Path(folder)):
            draft = Path(folder, "new")
            yield draft
            for file in draft.iterdir() if draft.is_dir() else [draft]:
                with file.open("rb+") as written:
                    os.fsync(written.fileno())
            if draft.is_dir() and target.is_dir():
                _replace_contents(draft, target)
            else:
                draft.replace(target)
    except (OSError, RuntimeError) as error:  # RuntimeError is a loop of links
        raise InputError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from None


def contents(folder: Path) -> list[Path]:
    return sorted(file for file in folder.iterdir() if not file.name.startswith(DRAFT_PREFIX))


def _replace_contents(draft: Path, folder: Path) -> None:
    """The folder itself stays, since it may be somebody's current one. The caller has checked its files."""
    stale = {file.name for file in contents(folder)} - {file.name for file in draft.iterdir()}
    for file in list(draft.iterdir()):
        file.replace(folder / file.name)
    for name in stale:
        (folder / name).unlink()


@contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Whether the lock was had. The system frees it however its holder ends, so a dead draft has none."""
    if sys.platform == "win32":
        yield False
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        had = False
        with suppress(OSError):  # another process has it, or the file system has no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            had = True
        yield had
    finally:
        os.close(descriptor)


@cache
def _remove_abandoned_drafts(folder: Path) -> None:
    """Those of processes that were killed outright. A draft is locked before it holds anything."""
    for draft in folder.glob(f"{DRAFT_PREFIX}*/new"):
        with suppress(OSError), _locked(draft.parent) as abandoned:
            if abandoned:
                shutil.rmtree(draft.parent)
