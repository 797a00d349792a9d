"""Writing a file that appears whole or not at all."""

import os
import secrets
import shutil
from contextlib import suppress

import trio


async def write_whole(path: trio.Path, pieces: trio.abc.ReceiveStream) -> None:
    # Beside its destination, since only a rename within one file system is atomic.
    draft = path.parent / f".moonlink-{secrets.token_hex(8)}.part"
    file = await draft.open("xb")
    try:
        async with file:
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
