"""Reading mail addresses.

`email.utils.getaddresses` is of no use here. Given one odd address, it makes up others or gives none at all, depending
on the release of Python, and it never says which one it could not read.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from tinyflow import AirflowException

Addresses = str | Iterable[str] | None

_QUOTED = r'"(?:[^"\\]|\\.)*"'
_COMMENT = r"\((?:[^()]|\([^()]*\))*\)"
_USER = r'[^\s()<>\[\]:;@\\,"]+'
_DOMAIN = r"[\w-]+(?:\.[\w-]+)*\.?|\[[\w.:]+\]"
# A name with no domain, such as root, is a user of the mail server's own machine.
_ADDRESS = re.compile(rf"(?:{_USER}|{_QUOTED})@(?:{_DOMAIN})|{_USER}")
_ENTRY = re.compile(rf"(?:{_QUOTED}|{_COMMENT}|[^,;])+")
_GROUP_LABEL = re.compile(r'\A(?:"[^"@]*"|[^"@<>:])+:')
_NAME_AND_ADDRESS = re.compile(rf'(?P<name>(?:{_QUOTED}|[^"<>])*)<(?P<address>[^<>]*)>')


class Mailbox(NamedTuple):
    name: str
    address: str

    def __str__(self) -> str:
        if not self.name:
            return self.address
        name = self.name.replace("\\", "\\\\").replace('"', '\\"')
        return f'"{name}" <{self.address}>'


class AddressList(NamedTuple):
    mailboxes: list[Mailbox]
    unreadable: list[str]

    @property
    def problem(self) -> str:
        entries = ", ".join(map(repr, self.unreadable))
        return (
            f"Cannot read {entries} as a mail address. Write each as me@example.com or "
            '"My Name" <me@example.com>, with commas between them and no line break.'
        )


def _without_comments(entry: str) -> str:
    def keep_if_quoted(found: re.Match[str]) -> str:
        return found[0] if found[0].startswith('"') else " "

    return re.sub(f"{_QUOTED}|{_COMMENT}", keep_if_quoted, entry)


def _unquoted(name: str) -> str:
    def contents(found: re.Match[str]) -> str:
        return re.sub(r"\\(.)", r"\1", found[0][1:-1])

    return " ".join(re.sub(_QUOTED, contents, name).split())


def _named_mailbox(name: str, address: str) -> Mailbox:
    if not _ADDRESS.fullmatch(address):
        raise ValueError("not an address")
    addresses_in_name = re.findall(r"\S+@\S+", re.sub(_QUOTED, " ", name))
    if any(other.strip("'").lower() != address.lower() for other in addresses_in_name):
        raise ValueError("perhaps two recipients, with no comma between them")
    return Mailbox(_unquoted(name), address)


def _read_entry(entry: str) -> list[Mailbox]:
    """The mailboxes in the text between two commas, or a ValueError."""
    if re.search(r"[\x00-\x08\n-\x1f\x7f\x85\u2028\u2029]", entry):
        raise ValueError("a line break or a control character")
    text = _GROUP_LABEL.sub("", _without_comments(entry)).strip()
    named = _NAME_AND_ADDRESS.fullmatch(text)
    if named:
        return [_named_mailbox(named["name"], named["address"].strip())]
    if _ADDRESS.fullmatch(text):
        return [Mailbox("", text)]
    words = text.split()
    if not all("@" in word and _ADDRESS.fullmatch(word) for word in words):
        raise ValueError("not addresses with spaces between them")
    if not words and "@" in entry:
        raise ValueError("an address that is only a comment")
    return [Mailbox("", word) for word in words]


def read_addresses(addresses: Addresses) -> AddressList:
    """Every entry of a list, or of text with commas or semicolons, either as mailboxes or as unreadable."""
    if addresses is None:
        addresses = []
    texts = [addresses] if isinstance(addresses, str) else addresses
    found = AddressList([], [])
    for text in texts:
        for entry in _ENTRY.findall(text):
            try:
                found.mailboxes.extend(_read_entry(entry.strip()))
            except ValueError:
                found.unreadable.append(entry.strip())
    return found


def mailboxes(addresses: Addresses) -> list[Mailbox]:
    """As `read_addresses`, but an unreadable entry is an error."""
    found = read_addresses(addresses)
    if found.unreadable:
        raise AirflowException(found.problem)
    return found.mailboxes


def sender_mailbox(sender: str) -> Mailbox:
    found = mailboxes(sender)
    if len(found) != 1:
        raise AirflowException(f"The sender {sender!r} is not one address. Put a name that holds a comma in quotes.")
    return found[0]
