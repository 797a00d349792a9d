"""Moving an object's chunks to another name, which takes two records and so two writes."""

import secrets
from collections.abc import Callable
from dataclasses import replace

import trio

from ...._common.errors import MoonlinkError
from ...._common.outcome import Outcome
from ..._jetstream.errors import AlreadyExists
from .errors import ChangeInDoubt, ObjectReplaced
from .index import Index
from .records import ObjectInfo, encode_info


async def rename(index: Index, old: ObjectInfo, new: ObjectInfo) -> None:
    """The new name comes first, so that the object has a name at every moment."""

    def if_free(earlier: ObjectInfo | None) -> ObjectInfo:
        if earlier is not None:
            raise AlreadyExists(f"store {index.bucket!r} already has an object {new.name!r}")
        return new

    try:
        await index.change(new.name, if_free)
        with trio.CancelScope(shield=True):
            await _retire_one(index, old, new)
    except ChangeInDoubt as error:
        raise ChangeInDoubt(
            f"object {old.name!r} of {index.bucket!r} may have that name, {new.name!r} or both. If "
            f"both, they share their data: purge {index.record_subject(new.name)!r} from "
            f"{index.stream!r} before changing either. The cause: {error}",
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
        raise


def _vacating(info: ObjectInfo) -> Callable[[ObjectInfo | None], ObjectInfo]:
    def deletion(earlier: ObjectInfo | None) -> ObjectInfo:
        if earlier is None or encode_info(earlier) != encode_info(info):
            raise ObjectReplaced(f"object {info.name!r} was changed while it was being renamed")
        # With another nuid, or the next writer of this name would purge the chunks.
        return replace(info, nuid=secrets.token_hex(11), deleted=True, size=0, chunks=0, digest="")

    return deletion
