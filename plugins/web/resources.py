"""Variables, Connections and pools, which the UI and the REST API both show and change, in the API's format."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping

from flask import abort

from tinyflow import AirflowNotFoundException, Json, PoolRecord, TinyflowError
from tinyflow_plugins.connections.connection import FIELDS, Connection
from tinyflow_plugins.connections.transfer import check_name, checked_connection
from tinyflow_plugins.connections.variable import DESCRIPTION
from tinyflow_plugins.web import queries
from tinyflow_plugins.web.redaction import redact, restore_secrets
from tinyflow_plugins.web.request_args import engine, parse_int

Item = dict[str, Json]


class Resource(ABC):
    """A collection of named items."""

    noun: str
    key: str  # The field that names an item.
    fields: tuple[str, ...]  # The fields that can be set.
    pattern_argument: str  # The argument with which the REST API searches the names.

    @abstractmethod
    def names(self) -> list[str]:
        """The names of all items, in order."""

    @abstractmethod
    def show(self, names: list[str]) -> list[Item]:
        """These items, without their secrets."""

    @abstractmethod
    def write(self, name: str, changes: Mapping[str, Json]) -> None:
        """Make an item, or change some of its fields."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Remove an item that exists."""

    def _check_exists(self, name: str) -> None:
        if name not in self.names():
            raise AirflowNotFoundException(f"There is no {self.noun} {name!r}.")

    def get(self, name: str) -> Item:
        self._check_exists(name)
        return self.show([name])[0]

    def create(self, name: object, values: Mapping[str, Json]) -> Item:
        if not isinstance(name, str):
            raise TinyflowError(f"A {self.noun} needs a {self.key}, as text.")
        name = check_name(name.strip())
        with engine.transaction():
            if name in self.names():
                abort(409, f"There is already a {self.noun} {name!r}. Edit it, or choose another name.")
            self.write(name, values)
        return self.get(name)

    def update(self, name: str, changes: Mapping[str, Json]) -> Item:
        with engine.transaction():
            self._check_exists(name)
            self.write(name, changes)
        return self.get(name)

    def delete(self, name: str) -> None:
        self._check_exists(name)
        self.remove(name)


class Variables(Resource):
    noun = "variable"
    key = "key"
    fields = ("value", "description")
    pattern_argument = "variable_key_pattern"

    def names(self) -> list[str]:
        return engine.secret_keys(self.noun)

    def show(self, names: list[str]) -> list[Item]:
        return [
            {
                "key": name,
                "value": redact(engine.get_secret(self.noun, name), name),
                "is_encrypted": True,
                "description": engine.get_secret(DESCRIPTION, name),
            }
            for name in names
        ]

    def write(self, name: str, changes: Mapping[str, Json]) -> None:
        old = engine.get_secret(self.noun, name)
        value = changes.get("value", old)
        if value is None:
            raise TinyflowError(f"Variable {name!r} needs a value.")
        text = value if isinstance(value, str) else json.dumps(value)
        engine.set_secret(self.noun, name, restore_secrets(text, old, name))
        if "description" in changes:
            description = changes["description"]
            engine.set_secret(DESCRIPTION, name, str(description) if description else None)

    def remove(self, name: str) -> None:
        with engine.transaction():
            engine.set_secret(self.noun, name, None)
            engine.set_secret(DESCRIPTION, name, None)


class Connections(Resource):
    noun = "connection"
    key = "connection_id"
    fields = FIELDS
    pattern_argument = "connection_id_pattern"

    def names(self) -> list[str]:
        return engine.secret_keys(self.noun)

    def _read(self, name: str) -> Item:
        """A Connection's fields, secrets included. They are empty if there is no such Connection."""
        text = engine.get_secret(self.noun, name)
        connection = Connection.parse(name, text) if text else Connection(name)
        return {field: getattr(connection, field) for field in FIELDS}

    def show(self, names: list[str]) -> list[Item]:
        items = []
        for name in names:
            redacted = {field: redact(value, field) for field, value in self._read(name).items()}
            items.append({self.key: name, **redacted})
        return items

    def write(self, name: str, changes: Mapping[str, Json]) -> None:
        values = self._read(name)
        for field, value in changes.items():
            if field == "extra" and isinstance(value, dict):
                value = json.dumps(value)
            if value == "":
                values[field] = None
            else:
                values[field] = restore_secrets(value, values[field], field)
        engine.set_secret(self.noun, name, checked_connection(name, values).as_json())

    def remove(self, name: str) -> None:
        engine.set_secret(self.noun, name, None)


class Pools(Resource):
    noun = "pool"
    key = "name"
    fields = ("slots", "description")
    pattern_argument = "pool_name_pattern"

    def names(self) -> list[str]:
        return sorted(pool.name for pool in engine.pools())

    def show(self, names: list[str]) -> list[Item]:
        pools = {pool.name: pool for pool in engine.pools()}
        usage = queries.pool_usage()
        return [self._item(pools[name], usage[name]) for name in names]

    @staticmethod
    def _item(pool: PoolRecord, usage: queries.StateCounts) -> Item:
        occupied = usage["running"] + usage["queued"]
        return {
            "name": pool.name,
            "slots": pool.slots,
            "description": pool.description,
            "include_deferred": False,
            "occupied_slots": occupied,
            "open_slots": -1 if pool.slots < 0 else pool.slots - occupied,
            "running_slots": usage["running"],
            "queued_slots": usage["queued"],
            "scheduled_slots": usage["scheduled"],
            "deferred_slots": usage["deferred"],
        }

    def write(self, name: str, changes: Mapping[str, Json]) -> None:
        values = self.get(name) if name in self.names() else {}
        values.update(changes)
        slots = parse_int(values.get("slots", ""), "The number of slots", minimum=-1)
        engine.set_pool(name, slots, str(values.get("description") or ""))

    def remove(self, name: str) -> None:
        if name == "default_pool":
            raise TinyflowError("The default pool cannot be deleted. Resize it instead.")
        engine.set_pool(name, None)


RESOURCES: dict[str, Resource] = {"variables": Variables(), "connections": Connections(), "pools": Pools()}
ANY_RESOURCE = f"<any({', '.join(RESOURCES)}):plural>"  # The part of a route that matches any of them.
