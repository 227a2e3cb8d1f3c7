"""The framing of a tar stream, for the executor's transfers to pods and the gateway's downloads.

`tarfile` can only pull content from a blocking file. Both callers get their content a piece at a
time, and the executor must know the stream's length beforehand. So they assemble the stream
themselves: `header`, the content and `padding` for each member, and then `END_OF_ARCHIVE`.
"""

import tarfile
from typing import Final

from refloat.protocol.internal import Member

END_OF_ARCHIVE: Final = bytes(2 * tarfile.BLOCKSIZE)


def header(member: Member, name: str, *, umask: int) -> bytes:
    """The blocks that come before a member's content."""
    info = tarfile.TarInfo(name)
    info.size, info.mtime = member.size or 0, int(member.modified)
    if member.is_folder:
        info.type = tarfile.DIRTYPE
    elif member.link is not None:
        info.type, info.linkname = tarfile.SYMTYPE, member.link
    info.mode = (0o777 if member.executable or member.is_folder else 0o666) & ~umask
    return info.tobuf(tarfile.GNU_FORMAT, errors="surrogateescape")


def padding(member: Member) -> bytes:
    """The zeros that fill the last block of a member's content."""
    return bytes(-(member.size or 0) % tarfile.BLOCKSIZE)
