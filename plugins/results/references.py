"""What stands in an XCom in place of a value that is pickled or large."""

from __future__ import annotations

from typing import NotRequired, TypedDict


class InlinePickle(TypedDict):
    data: str  # In base 64.
    stream_size: int
    signature: str  # Of the stream's digest.
    preview: str
    secrets: NotRequired[list[str]]  # Those in the value. With them in its text, the XCom is stored encrypted.


class FileReference(TypedDict):
    digest: str  # It comes first, where `Codec.files_of` looks for it.
    size: int
    preview: str
    is_text: NotRequired[bool]  # The file is one string, in UTF-8.
    # A pickle has these two. Any other file holds JSON.
    stream_size: NotRequired[int]
    signature: NotRequired[str]
    # A file that holds secrets is encrypted, with a key of its own.
    key: NotRequired[str]
    secrets: NotRequired[list[str]]
