"""Writing a file that appears whole or not at all.

It is written as a draft beside its destination, since only a rename within one file system is
atomic. Its writer keeps the draft locked, and a lock ends with its process. So a draft that is not
locked was left by a killed download, and the next one into that folder removes it.
"""

import os
import re
import secrets
import shutil
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import trio

_DRAFT = re.compile(r"\.moonlink-[0-9a-f]{16}\.part")


async def write_whole(path: trio.Path, pieces: trio.abc.ReceiveStream) -> None:
    folder = Path(path.parent)
    await trio.to_thread.run_sync(_remove_abandoned_drafts, folder)
    file = trio.wrap_file(await trio.to_thread.run_sync(_open_draft, folder))
    draft = trio.Path(file.name)
    try:
        with suppress(FileNotFoundError):  # A private file must stay private.
            await trio.to_thread.run_sync(shutil.copymode, path, draft)
        async for piece in pieces:
            await file.write(piece)
        await file.flush()
        await trio.to_thread.run_sync(os.fsync, file.fileno())
        await draft.replace(path)
    except BaseException:
        with trio.CancelScope(shield=True):
            await draft.unlink(missing_ok=True)
        raise
    finally:
        with trio.CancelScope(shield=True):
            await file.aclose()


def _open_draft(folder: Path) -> BinaryIO:
    import fcntl  # Not every system has it, and only a download needs it.

    while True:
        draft = folder / f".moonlink-{secrets.token_hex(8)}.part"
        file = draft.open("xb")
        with suppress(OSError):  # Where nobody can lock, nobody removes drafts either.
            fcntl.flock(file, fcntl.LOCK_EX)
        if draft.exists():  # Before it was locked, it looked abandoned.
            return file
        file.close()


def _remove_abandoned_drafts(folder: Path) -> None:
    import fcntl

    with suppress(PermissionError):  # A folder may take files and refuse to list them.
        for name in filter(_DRAFT.fullmatch, os.listdir(folder)):
            with suppress(OSError):  # It is locked, has just gone, or is another user's.
                draft = os.open(folder / name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
                try:
                    fcntl.flock(draft, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    (folder / name).unlink()
                finally:
                    os.close(draft)
