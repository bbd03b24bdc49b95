"""How to reach an outside system, in Airflow's URI and JSON forms."""

from __future__ import annotations

import json
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from tinyflow import AirflowException, AirflowNotFoundException, current_link, mask_secret
from tinyflow_plugins.connections.sensitive import mask_sensitive

FIELDS = ("conn_type", "description", "host", "login", "password", "schema", "port", "extra")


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
        self.port = int(port) if port else None
        self.extra = json.dumps(extra) if isinstance(extra, dict) else extra
        if uri:
            self._read_uri(uri)

    def __repr__(self) -> str:
        return self.conn_id or ""

    def _read_uri(self, uri: str) -> None:
        kind, _, rest = uri.partition("://")
        protocol, nested, after = rest.partition("://")  # As in spark://https://host.
        has_protocol = bool(nested) and protocol.isalnum()
        parts = urlsplit(f"//{after if has_protocol else rest}")
        self.conn_type = "postgres" if kind == "postgresql" else kind.replace("-", "_")
        host = (
            parts.netloc.rpartition("@")[2].partition(":")[0]
            if "%2f" in parts.netloc.rpartition("@")[2].lower()
            else parts.hostname
        )
        self.host = f"{protocol}://" * has_protocol + unquote(host or "")
        self.login, self.password = (part and unquote(part) for part in (parts.username, parts.password))
        self.schema, self.port = unquote(parts.path[1:]), parts.port
        if query := dict(parse_qsl(parts.query, keep_blank_values=True)):
            self.extra = query.get("__extra__") or json.dumps(query)

    @classmethod
    def parse(cls, conn_id: str, text: str) -> Connection:
        """A connection from its URI or JSON form."""
        try:
            return cls.from_json(text, conn_id) if text.lstrip().startswith("{") else cls(conn_id, uri=text.strip())
        except (ValueError, TypeError) as error:  # Their text may hold part of the password.
            advice = "In a URI, percent-encode the password; in JSON, use the keys " + ", ".join(FIELDS)
            raise AirflowException(f"Connection {conn_id!r} is malformed ({type(error).__name__}). {advice}.") from None

    @classmethod
    def from_json(cls, value: str, conn_id: str | None = None) -> Connection:
        return cls(**json.loads(value) | {"conn_id": conn_id})

    def as_json(self) -> str:
        return json.dumps({name: getattr(self, name) for name in FIELDS if getattr(self, name) is not None})

    @classmethod
    def get(cls, conn_id: str) -> Connection:
        """A connection from plugins, the environment or the store. Its secrets are masked from here on."""
        link = current_link()
        connection: Connection | None = link.settings.plugins.hook.tinyflow_connection(conn_id=conn_id)
        if not connection:
            if not (text := link.ask("secret_get", kind="connection", key=conn_id)):
                advice = f"Add it with: tinyflow connections add {conn_id} --conn-uri URI"
                raise AirflowNotFoundException(f"There is no connection {conn_id!r}. {advice}")
            connection = cls.parse(conn_id, text)
        mask_secret([connection.password, connection.password and quote(connection.password, safe="")])
        mask_sensitive(connection.extra_dejson)
        return connection

    get_connection_from_secrets = get

    @property
    def extra_dejson(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.extra or "{}"))
        except (ValueError, TypeError):
            raise AirflowException(f"The extra of connection {self.conn_id!r} is not a JSON object.") from None

    def get_password(self) -> str | None:
        return self.password

    def get_extra(self) -> str | None:
        return self.extra

    def get_uri(self) -> str:
        protocol, separator, host = (self.host or "").rpartition("://")
        user = quote(self.login or "", safe="") + (f":{quote(self.password, safe='')}" if self.password else "")
        place = quote(host, safe="") + (f":{self.port}" if self.port else "")
        path, extra = f"/{quote(self.schema, safe='')}" if self.schema else "", self.extra_dejson
        query = urlencode(
            extra if all(isinstance(value, str) for value in extra.values()) else {"__extra__": self.extra}
        )
        kind = (self.conn_type or "").lower().replace("_", "-")
        tail = f"{'' if path else '/'}?{query}" if query else ""
        return f"{kind}://{protocol}{separator}{f'{user}@' if user else ''}{place}{path}{tail}"

    def get_hook(self, *, hook_params: dict[str, Any] | None = None) -> Any:
        for kind in current_link().settings.gather("tinyflow_hooks"):
            if getattr(kind, "conn_type", None) == self.conn_type:
                return kind(**{kind.conn_name_attr: self.conn_id}, **(hook_params or {}))
        raise AirflowException(f"No installed plugin has a connection hook for the type {self.conn_type!r}.")
