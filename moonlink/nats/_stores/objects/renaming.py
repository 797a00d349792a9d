"""Moving an object's chunks to another name, which cannot be done in one write.

The new name comes before the old one goes, so that the object has a name at every moment. A rename
that is cut short thus leaves two names with the same chunks. Each record points to the other, so
that deleting or overwriting one of them keeps the chunks.
"""

import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import trio

from ...._common.errors import MoonlinkError
from ...._common.outcome import Outcome
from ..._jetstream.errors import AlreadyExists
from .errors import ChangeInDoubt, ObjectReplaced
from .index import Index
from .records import ObjectInfo, encode_info


async def rename(index: Index, old: ObjectInfo, new: ObjectInfo) -> None:
    def if_free(earlier: ObjectInfo | None) -> ObjectInfo:
        if earlier is not None:
            raise AlreadyExists(f"store {index.bucket!r} already has an object {new.name!r}")
        return new

    if await index.is_shared(old):
        raise AlreadyExists(
            f"an unfinished rename has left {old.name!r} of {index.bucket!r} with the second name "
            f"{old.other_name!r}: delete one of them, which keeps the data"
        )
    if_free(await index.find(new.name))
    new = replace(new, other_name=old.name)
    try:
        old = await index.note_rename(old, new.name)
        await index.change(new.name, if_free)
        with trio.CancelScope(shield=True):
            await _retire_one(index, old, new)
    except ChangeInDoubt as error:
        raise ChangeInDoubt(
            f"object {old.name!r} of {index.bucket!r} may have that name, {new.name!r} or both. If "
            f"both, delete either one, or purge {index.record_subject(new.name)!r} from "
            f"{index.stream!r}. The cause: {error}",
            outcome=Outcome.UNKNOWN,
        ) from error


async def _retire_one(index: Index, old: ObjectInfo, new: ObjectInfo) -> None:
    try:
        await index.change(old.name, _vacating(old), keep_chunks=True)
    except ChangeInDoubt:
        raise
    except MoonlinkError:
        try:
            await index.change(new.name, _vacating(new), keep_chunks=True)
        except MoonlinkError as error:
            raise ChangeInDoubt(str(error)) from error
        # Whoever replaced the object meanwhile has kept its chunks for the new name's sake.
        with suppress(MoonlinkError):
            if index.chunk_subject(old.nuid) not in await index.named_chunks():
                await index.discard_chunks(old)
        raise


def _vacating(info: ObjectInfo) -> Callable[[ObjectInfo | None], ObjectInfo]:
    def deletion(earlier: ObjectInfo | None) -> ObjectInfo:
        if earlier is None or encode_info(earlier) != encode_info(info):
            raise ObjectReplaced(f"object {info.name!r} was changed while it was being renamed")
        # With another nuid, or the next writer of this name would purge the chunks.
        return replace(info, nuid=secrets.token_hex(11), deleted=True, size=0, chunks=0, digest="")

    return deletion
