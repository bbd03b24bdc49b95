"""Which keys of an HTTP connection's extra are options of the client, and which are headers for the server."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from tinyflow import AirflowException, mask_secret
from tinyflow_hooks.base import parse_switch
from tinyflow_plugins.connections.sensitive import mask_sensitive


def _from_json(value: Any) -> Any:
    """A URI gives a list or a mapping as text."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        return json.loads(value)
    return value


def _timeout(value: Any) -> Any:
    value = _from_json(value)
    if isinstance(value, list):
        return tuple(value)
    return float(value) if isinstance(value, str) else value


def _cert(value: Any) -> Any:
    value = _from_json(value)
    return tuple(value) if isinstance(value, list) else value


def _verify(value: Any) -> bool | str:
    with suppress(ValueError):
        return parse_switch(value)
    return str(value)


def _proxy_url(text: str) -> str:
    """Checked here, because requests would quote a URL that it cannot read, with its password."""
    url = text.strip() if "://" in text else f"http://{text.strip()}"
    parts = urlsplit(url)
    is_cut_short = "@" in parts.path + parts.query + parts.fragment
    if is_cut_short or not parts.hostname or parts.port == 0 or re.search(r"\s", url):
        raise ValueError("not a proxy's URL")
    if parts.password:
        mask_sensitive(url)
        login = unquote(f"{parts.username}:{parts.password}")
        mask_secret(base64.b64encode(login.encode()).decode())
    return url


def _proxies(value: Any) -> dict[str, Any]:
    value = _from_json(value)
    if isinstance(value, str):
        value = {"http": value, "https": value}
    proxies = dict(value)
    for scheme, url in proxies.items():
        if url and scheme != "no_proxy":
            proxies[scheme] = _proxy_url(url)
    return proxies


def _srv_lookup(value: Any) -> bool:
    if parse_switch(value):
        raise ValueError("not supported")
    return False


class Option(NamedTuple):
    parse: Callable[[Any], Any]
    expected: str


_SWITCH = Option(parse_switch, "true or false")
_COUNT = Option(int, "a whole number")
_OPTIONS = {
    "allow_redirects": _SWITCH,
    "cert": Option(_cert, "a path, or a list of the paths of a certificate and its key"),
    "check_response": _SWITCH,
    "max_redirects": _COUNT,
    "proxies": Option(_proxies, "a URL like http://me:pw@host:3128, with its password percent-encoded"),
    "retries": _COUNT,
    "srv_lookup": Option(_srv_lookup, "false, and put the server's own host and port in the connection"),
    "stream": _SWITCH,
    "timeout": Option(_timeout, "a number of seconds"),
    "trust_env": _SWITCH,
    "verify": Option(_verify, "true, false or the path of an authority's certificate"),
}
_ALIASES = {"proxy": "proxies", "verify_ssl": "verify"}


def _option_name(key: str) -> str | None:
    name = key.strip().lower().replace("-", "_")
    name = _ALIASES.get(name, name)
    return name if name in _OPTIONS else None


def _parse(name: str, key: str, value: Any) -> Any:
    try:
        return _OPTIONS[name].parse(value)
    except (ValueError, TypeError, AttributeError):
        # The value is left out, because it may hold a password.
        raise AirflowException(f"Cannot use the HTTP option {key!r}. Set it to {_OPTIONS[name].expected}.") from None


def read_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """The options among these keys, under the names that requests has for them."""
    options: dict[str, Any] = {}
    aliases_first = sorted(given, key=lambda key: key in _OPTIONS)  # So that the proper name wins.
    for key in aliases_first:
        name = _option_name(key)
        value = given[key]
        if name == "timeout" and value is None:
            options[name] = None
        elif name and value not in (None, ""):  # To requests, a blank `verify` would mean false.
            options[name] = _parse(name, key, value)
    options.pop("srv_lookup", None)
    return options


def without_options(given: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in given.items() if not _option_name(key)}


def read_headers(extra: Mapping[str, Any]) -> dict[str, str]:
    """The headers in a connection's extra. What looks like a misnamed option is refused, not sent to the server."""
    headers = {}
    for key, value in without_options(extra).items():
        is_about_a_proxy = not {"proxy", "proxies"}.isdisjoint(key.lower().split("_"))
        if is_about_a_proxy or isinstance(value, dict | list):
            raise AirflowException(
                f"The connection's extra {key!r} is neither a header nor an option. Give a header as text, and a "
                "proxy as proxy=http://me:pw@host:3128."
            )
        if value is not None:
            headers[key] = str(value)
    return headers


def check_headers(headers: Mapping[str, Any]) -> None:
    """Refuse what requests would refuse, but without quoting the value, which is often a key."""
    for name, value in headers.items():
        if isinstance(value, str) and re.search(r"^\s|[\r\n]|[^\x00-\xff]", value):
            raise AirflowException(
                f"The value of the header {name!r} starts with a space, or holds a line break or a character "
                "outside Latin-1. Remove that."
            )
