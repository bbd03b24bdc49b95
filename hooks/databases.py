"""SQLite, PostgreSQL and MySQL."""

from __future__ import annotations

import datetime as dt
import importlib
import json
import re
import shutil
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from decimal import Decimal
from typing import Any
from urllib.parse import quote, urlencode
from uuid import UUID

from tinyflow import AirflowException
from tinyflow_hooks.base import extra_switch
from tinyflow_hooks.sql import COMMENT, SqlHook
from tinyflow_hooks.sql_values import json_text
from tinyflow_plugins.connections.connection import Connection

_CONNECT_SECONDS = 30
_MYSQL_SWITCHES = "autocommit binary_prefix local_infile ssl_disabled ssl_verify_cert ssl_verify_identity use_unicode"


def _driver(module: str, requirement: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise AirflowException(f"Cannot import {module}: {error}. Install it with: pip install {requirement}") from None


class SqliteHook(SqlHook):
    """The file at the connection's host, or at the path of a URI such as `sqlite:///data/shop.db`."""

    conn_type = "sqlite"
    conn_name_attr = "sqlite_conn_id"
    default_conn_name = "sqlite_default"
    placeholder = "?"
    quoted = rf"{SqlHook.quoted}|`[^`]*`|\[[^\]]*\]"

    def get_conn(self, **options: str) -> sqlite3.Connection:
        connection = self.get_connection(self.conn_id)
        path = self.database or _sqlite_path(connection)
        if not path:
            raise AirflowException(
                f"Connection {self.conn_id!r} names no file. Give a URI like sqlite:///data/shop.db."
            )
        location = path if path.startswith("file:") else f"file:{quote(path)}"
        query = urlencode(options | connection.extra_dejson)
        separator = "&" if "?" in location else "?"
        try:
            return sqlite3.connect(location + separator + query, timeout=_CONNECT_SECONDS, uri=True)
        except sqlite3.OperationalError as error:
            raise AirflowException(f"Cannot open {path} for connection {self.conn_id!r}: {error}.") from None

    def set_autocommit(self, conn: Any, autocommit: bool) -> None:
        conn.isolation_level = None if autocommit else ""

    def begin(self, conn: Any, statements: Sequence[str]) -> None:
        """The driver would commit each CREATE or DROP at once, so that a script could stop half way."""
        parts = [one for statement in statements for one in self.split(statement)]
        own = re.compile(rf"(?:\s|(?>{COMMENT}))*+(begin|commit|end|vacuum|pragma|attach|detach)\b", re.DOTALL | re.I)
        if len(parts) > 1 and not any(map(own.match, parts)):
            conn.execute("BEGIN" if all(one.upper().startswith("SELECT") for one in parts) else "BEGIN IMMEDIATE")

    def execute(self, cursor: Any, statement: str, parameters: Any) -> None:
        for one in self.split(statement):  # The driver takes one at a time.
            super().execute(cursor, one, parameters)

    def adapt(self, value: Any) -> Any:
        if isinstance(value, dt.datetime):
            return value.isoformat(" ")
        if isinstance(value, dt.date | dt.time):
            return value.isoformat()
        if isinstance(value, dt.timedelta):
            return value.total_seconds()
        if isinstance(value, Decimal):
            return _sqlite_number(value)
        if isinstance(value, UUID):
            return str(value)
        if isinstance(value, dict | list | tuple):
            return json_text(value)
        return value

    def adapt_cell(self, value: Any) -> Any:
        """A column of text keeps every digit of a Decimal, and a numeric one makes a number of them."""
        return str(value) if isinstance(value, Decimal) else self.adapt(value)

    def is_complete(self, statement: str) -> bool:
        return sqlite3.complete_statement(statement)

    def probe(self) -> None:
        with closing(self.get_conn(mode="ro")) as conn:
            conn.execute("SELECT count(*) FROM sqlite_master")


def _sqlite_path(connection: Connection) -> str:
    """The file's path, which a URI splits into a host and a schema."""
    path = connection.host or ""
    if connection.schema:
        path += "/" + connection.schema.lstrip("/")
    return path


def _sqlite_number(value: Decimal) -> int | float | str:
    """A number if one can hold it, because in `sum(price) > ?` text would be greater than any sum."""
    if value.is_finite() and value == value.to_integral_value() and abs(value) < 2**63:
        return int(value)
    if Decimal(f"{float(value):.15g}") == value:
        return float(value)
    return str(value)


class PostgresHook(SqlHook):
    """Through psycopg 3. The connection's extra holds further libpq options, such as `sslmode`."""

    conn_type = "postgres"
    conn_name_attr = "postgres_conn_id"
    default_conn_name = "postgres_default"
    quoted = rf"\b[eE]'(?:[^'\\]|\\.|'')*'|{SqlHook.quoted}|(?<!\w)(?P<tag>\$\w*\$).*?(?P=tag)"

    def get_conn(self) -> Any:
        psycopg = _driver("psycopg", "'psycopg[binary]'")
        connection = self.get_connection(self.conn_id)
        place = {"host": connection.host, "port": connection.port, "dbname": self.database or connection.schema}
        options = place | {
            "user": connection.login,
            "password": connection.password,
            "connect_timeout": _CONNECT_SECONDS,
        }
        options = {name: value for name, value in options.items() if value} | connection.extra_dejson
        options["autocommit"] = extra_switch(connection, "autocommit")
        # Binding in the client, as psycopg2 does, lets any statement have parameters, and a script have many.
        return psycopg.connect(cursor_factory=psycopg.ClientCursor, **options)

    def execute(self, cursor: Any, statement: str, parameters: Any) -> None:
        super().execute(cursor, statement, parameters)
        while cursor.nextset():  # A script's result is that of its last statement.
            pass

    def upsert(self, insert: str, columns: Sequence[str], key: Sequence[str]) -> str:
        if not (columns and key):
            raise AirflowException("To replace rows in PostgreSQL, give target_fields and replace_index.")
        changes = ", ".join(f"{name} = excluded.{name}" for name in columns if name not in key)
        action = f"UPDATE SET {changes}" if changes else "NOTHING"
        return f"{insert} ON CONFLICT ({', '.join(key)}) DO {action}"

    def copy_expert(self, sql: str, filename: str) -> None:
        """Run `COPY ... FROM STDIN` on the file, or `COPY ... TO STDOUT` into it."""
        keywords = re.sub(f"{self.comment}|{self.quoted}", " ", sql, flags=re.DOTALL)
        with self.get_conn() as conn, conn.cursor() as cursor, cursor.copy(sql) as copy:
            if not re.search(r"\bTO\s+STD(OUT|IN)\b", keywords, re.IGNORECASE):  # In doubt, overwrite no file.
                with open(filename, "rb") as source:
                    shutil.copyfileobj(source, copy)
            else:
                with open(filename, "wb") as sink:
                    sink.writelines(copy)


class MySqlHook(SqlHook):
    """MySQL and MariaDB, through PyMySQL. The connection's extra holds further arguments of `pymysql.connect`."""

    conn_type = "mysql"
    conn_name_attr = "mysql_conn_id"
    default_conn_name = "mysql_default"
    name_quote = "`"
    comment = r"(?:--(?=\s)|#)[^\n]*|/\*.*?\*/"
    quoted = r"'(?:[^'\\]|\\.)*'|\"(?:[^\"\\]|\\.)*\"|`[^`]*`"

    def get_conn(self) -> Any:
        pymysql = _driver("pymysql", "pymysql")
        connection = self.get_connection(self.conn_id)
        place = {"host": connection.host, "port": connection.port, "database": self.database or connection.schema}
        options: dict[str, Any] = place | {"user": connection.login, "password": (connection.password or "").encode()}
        options = {name: value for name, value in options.items() if value} | {"connect_timeout": _CONNECT_SECONDS}
        for name, value in connection.extra_dejson.items():  # A URI gives every value as text.
            if name in _MYSQL_SWITCHES.split():
                options[name] = extra_switch(connection, name)
            elif name == "ssl" or name.endswith("_timeout"):
                options[name] = json.loads(value) if isinstance(value, str) else value
            elif name != "client":  # The provider's choice of driver.
                options[name] = value
        return pymysql.connect(**options)

    def set_autocommit(self, conn: Any, autocommit: bool) -> None:
        conn.autocommit(autocommit)

    def execute(self, cursor: Any, statement: str, parameters: Any) -> None:
        for one in self.split(statement):  # The server takes one at a time, which limits what an injection can do.
            super().execute(cursor, one, parameters)

    def adapt(self, value: Any) -> Any:
        """The driver would drop a time zone, misread a negative duration and store the `str()` of any object."""
        if isinstance(value, dt.datetime) and value.utcoffset() is not None:
            return value.astimezone(dt.UTC).replace(tzinfo=None)
        if isinstance(value, dt.time) and value.tzinfo:
            raise AirflowException(f"MySQL cannot store the time zone of the time {value}. Give a time without one.")
        if isinstance(value, dt.timedelta):
            return _mysql_duration(value)
        if isinstance(value, UUID):
            return str(value)
        if isinstance(value, dict):
            return json_text(value)
        if isinstance(value, list | tuple):  # For `IN %s`.
            return tuple(map(self.adapt, value))
        if not isinstance(value, int | float | str | bytes | Decimal | dt.date | dt.time | None):
            raise AirflowException(f"MySQL cannot store a {type(value).__name__}. Convert it to text or a number.")
        return value

    def adapt_cell(self, value: Any) -> Any:
        return json_text(value) if isinstance(value, list | tuple) else self.adapt(value)

    def is_complete(self, statement: str) -> bool:
        """Only a client's DELIMITER could say where a routine's body ends, so it takes the rest of its text."""
        kind = r"(CREATE\s+(OR\s+REPLACE\s+)?(DEFINER\s*=\s*\S+\s+)?(PROCEDURE|FUNCTION|TRIGGER|EVENT)\b.*\bBEGIN\b)"
        return not re.match(rf"(?:\s|(?>{self.comment}))*+{kind}", statement, re.DOTALL | re.IGNORECASE)


def _mysql_duration(value: dt.timedelta) -> str:
    sign = "-" if value < dt.timedelta() else ""
    hours, rest = divmod(abs(value), dt.timedelta(hours=1))
    minutes, seconds = divmod(rest.seconds, 60)
    fraction = f".{rest.microseconds:06}" if rest.microseconds else ""
    return f"{sign}{hours:02}:{minutes:02}:{seconds:02}{fraction}"
