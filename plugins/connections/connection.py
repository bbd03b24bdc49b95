"""How to reach an outside system, in Airflow's URI and JSON forms."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from tinyflow import AirflowException, AirflowNotFoundException, Settings, current_client, did_you_mean
from tinyflow_plugins.connections.sensitive import masked, secrets_in, spellings

FIELDS = ("conn_type", "description", "host", "login", "password", "schema", "port", "extra")
_URI_ADVICE = "Write TYPE://LOGIN:PASSWORD@HOST:PORT/SCHEMA, and percent-encode / ? # [ ] and spaces in each part."


class _Malformed(ValueError):
    """Its text holds no part of the connection, so it is safe to show."""


def _text(name: str, value: Any) -> str | None:
    if isinstance(value, dict | list | bool | float):
        raise _Malformed(f"Its {name} must be {'a whole number' if name == 'port' else 'text, in quotes'}.")
    if value is None:
        return None
    return str(value).strip() if name in ("conn_type", "host") else str(value)


def _port(value: Any) -> int | None:
    if value in (None, ""):
        return None
    if not (str(value).strip().isdecimal() and int(value) < 65536):
        raise _Malformed("Its port must be a number up to 65535.")
    return int(value)


def _uri_fields(uri: str) -> dict[str, Any]:
    kind, separator, rest = uri.partition("://")
    protocol, nested, after = rest.partition("://")  # As in spark://https://host.
    has_protocol = bool(nested) and protocol.isalnum()
    try:
        parts = urlsplit(f"//{after if has_protocol else rest}")
        port = parts.port
    except ValueError:
        raise _Malformed(_URI_ADVICE) from None
    # A password that was not encoded would be cut short, and its end taken for something that may be shown.
    is_cut = "#" in rest or (":" in parts.netloc and "@" in parts.path + parts.query.partition("=")[0])
    if is_cut or not (separator and re.fullmatch(r"[\w+.-]+", kind)):
        raise _Malformed(_URI_ADVICE)
    place = parts.netloc.rpartition("@")[2]
    is_path = "%2f" in place.lower() or kind == "sqlite"  # Whose case matters.
    host = place.partition(":")[0] if is_path else parts.hostname
    query = dict(parse_qsl(parts.query, keep_blank_values=True))
    return {
        "conn_type": kind,
        "host": f"{protocol}://" * has_protocol + unquote(host or ""),
        "login": parts.username and unquote(parts.username),
        "password": parts.password and unquote(parts.password),
        "schema": unquote(parts.path[1:]),
        "port": port,
        "extra": query.get("__extra__") or query or None,
    }


class Connection:
    def __init__(
        self,
        conn_id: str | None = None,
        conn_type: str | None = None,
        description: str | None = None,
        host: str | None = None,
        login: str | None = None,
        password: str | None = None,
        schema: str | None = None,
        port: int | str | None = None,
        extra: str | dict[str, Any] | None = None,
        uri: str | None = None,
    ) -> None:
        self.conn_id, self.conn_type, self.description = conn_id, conn_type, description
        self.host, self.login, self.password, self.schema = host, login, password, schema
        self.port = _port(port)
        self.extra = json.dumps(extra) if isinstance(extra, dict) else extra
        if uri:
            if any((conn_type, host, login, password, schema, port, extra)):
                raise _Malformed("Give either a URI or its parts, not both.")
            vars(self).update(vars(Connection(conn_id, description=description, **_uri_fields(uri.strip()))))
        if self.conn_type:
            self.conn_type = "postgres" if self.conn_type == "postgresql" else self.conn_type.replace("-", "_")

    def __repr__(self) -> str:
        return self.conn_id or ""

    @classmethod
    def parse(cls, conn_id: str, given: str | Mapping[str, Any]) -> Connection:
        """A connection from its URI, its JSON or its fields. No error shows any of its values."""
        try:
            if isinstance(given, str):
                given = json.loads(given) if given.lstrip().startswith("{") else {"uri": given.strip() or "?"}
            return cls._from_fields(conn_id, dict(given))
        except json.JSONDecodeError as error:
            problem = f"Its JSON is not valid: {error}."
        except _Malformed as error:
            problem = str(error)
        raise AirflowException(f"Connection {conn_id!r} is malformed. {problem}")

    @classmethod
    def _from_fields(cls, conn_id: str, fields: dict[str, Any]) -> Connection:
        for derived in ("conn_id", "id", "is_encrypted", "is_extra_encrypted", "get_uri", "team_name"):
            fields.pop(derived, None)
        extra = next(filter(None, [fields.pop("extra", None), fields.pop("extra_dejson", None)]), None)
        if unknown := fields.keys() - {*FIELDS, "uri"}:
            hint = did_you_mean(min(unknown), FIELDS) or f" The fields are {', '.join(FIELDS)}."
            raise _Malformed(f"It has the unknown field {min(unknown)!r}.{hint}")
        if not isinstance(extra, str | dict | None):
            raise _Malformed("Its extra must be a JSON object.")
        return cls(conn_id, extra=extra, **{name: _text(name, value) for name, value in fields.items()})

    @classmethod
    def from_json(cls, value: str, conn_id: str | None = None) -> Connection:
        return cls.parse(conn_id or "", value)

    def to_dict(self) -> dict[str, Any]:
        return {"conn_id": self.conn_id, **{name: getattr(self, name) for name in FIELDS}, "extra": self.extra_dejson}

    def as_json(self) -> str:
        return json.dumps({name: getattr(self, name) for name in FIELDS if getattr(self, name) is not None})

    def secrets(self, settings: Settings) -> set[str]:
        """The text to mask: the password, and whatever in the extra has a sensitive name."""
        return spellings(self.password or "") | set(secrets_in([self.extra, self.host], "", settings))

    @classmethod
    def find(cls, conn_id: str) -> Connection | None:
        """A connection from plugins, the environment or the store. Its secrets are masked from here on."""
        client = current_client()
        connection: Connection | None = client.settings.plugins.hook.tinyflow_connection(conn_id=conn_id)
        if not connection and (text := client.request("secret_get", kind="connection", key=conn_id)):
            connection = cls.parse(conn_id, text)
        for secret in connection.secrets(client.settings) if connection else ():
            client.hide(secret)
        return connection

    @classmethod
    def get(cls, conn_id: str) -> Connection:
        """As `find`, but it must exist."""
        if not (connection := cls.find(conn_id)):
            advice = f"Add it with: tinyflow connections add {conn_id} --conn-uri URI"
            raise AirflowNotFoundException(f"There is no connection {conn_id!r}. {advice}")
        return connection

    get_connection_from_secrets = get

    @property
    def extra_dejson(self) -> dict[str, Any]:
        with suppress(ValueError):
            if isinstance(extra := json.loads(self.extra or "{}"), dict):
                return extra
        raise AirflowException(f"The extra of connection {self.conn_id!r} is not a JSON object.")

    def get_extra_dejson(self) -> dict[str, Any]:
        return self.extra_dejson

    def get_password(self) -> str | None:
        return self.password

    def set_password(self, value: str | None) -> None:
        self.password = value

    def get_extra(self) -> str | None:
        return self.extra

    def set_extra(self, value: str | None) -> None:
        self.extra = value

    def get_uri(self) -> str:
        protocol, separator, host = (self.host or "").rpartition("://")
        user = quote(self.login or "", safe="") + (f":{quote(self.password, safe='')}" if self.password else "")
        is_ipv6 = re.fullmatch(r"[\da-f]*(:[\da-f]*){2,}", host)
        place = (f"[{host}]" if is_ipv6 else quote(host, safe="")) + (f":{self.port}" if self.port else "")
        path, extra = f"/{quote(self.schema, safe='')}" if self.schema else "", self.extra_dejson
        query = urlencode(
            extra if all(isinstance(value, str) for value in extra.values()) else {"__extra__": self.extra}
        )
        kind = (self.conn_type or "").lower().replace("_", "-")
        tail = f"{'' if path else '/'}?{query}" if query else ""
        return f"{kind}://{protocol}{separator}{f'{user}@' if user else ''}{place}{path}{tail}"

    def get_hook(self, *, hook_params: dict[str, Any] | None = None, prefer_bundled: bool = False) -> Any:
        """The connection hook for its type: a plugin's, else a provider's, which Airflow's DAGs expect, else ours."""
        import tinyflow_hooks
        from tinyflow_plugins import providers

        wanted, given = (self.conn_type or "").lower(), current_client().settings.gather("tinyflow_hooks")
        finders = [providers.hook_class, tinyflow_hooks.hook_class][:: -1 if prefer_bundled else 1]
        of_plugins = (kind for kind in given if str(getattr(kind, "conn_type", None)).lower() == wanted)
        if not (kind := next(of_plugins, None) or finders[0](wanted) or finders[1](wanted)):
            advice = "Install the plugin or provider that has one."
            raise AirflowException(f"There is no connection hook for the type {self.conn_type!r}. {advice}")
        return kind(**{getattr(kind, "conn_name_attr", "conn_id"): self.conn_id}, **(hook_params or {}))

    def test_connection(self) -> tuple[bool, str]:
        try:
            works, message = self.get_hook(prefer_bundled=True).test_connection()
        except Exception as error:
            works, message = False, str(error)
        return works, masked(message)
