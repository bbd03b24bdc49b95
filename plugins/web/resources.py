"""Variables, Connections and pools as the UI and the API both show and change them, in the API's shapes."""

from __future__ import annotations

import json
from collections.abc import Mapping

from flask import abort

from tinyflow import AirflowNotFoundException, Json, TinyflowError
from tinyflow_plugins.connections.connection import FIELDS, Connection
from tinyflow_plugins.connections.transfer import check_name, checked_connection
from tinyflow_plugins.connections.variable import DESCRIPTION
from tinyflow_plugins.web import reads
from tinyflow_plugins.web.redaction import hidden, restored
from tinyflow_plugins.web.request_args import engine, whole_number

Item = dict[str, Json]


class Kind:
    """One kind of named thing. `key` is the field that names an item, and `fields` are those that can be set."""

    noun: str
    key: str
    fields: tuple[str, ...]

    def names(self) -> list[str]:
        return engine.secret_keys(self.noun)

    def show(self, names: list[str]) -> list[Item]:
        raise NotImplementedError

    def write(self, name: str, changes: Mapping[str, Json]) -> None:
        raise NotImplementedError

    def remove(self, name: str) -> None:
        engine.set_secret(self.noun, name, None)

    def get(self, name: str) -> Item:
        return self.show([self._known(name)])[0]

    def _known(self, name: str) -> str:
        if name not in self.names():
            raise AirflowNotFoundException(f"There is no {self.noun} {name!r}.")
        return name

    def create(self, name: Json, values: Mapping[str, Json]) -> Item:
        if not isinstance(name, str):
            raise TinyflowError(f"A {self.noun} needs a {self.key}, as text.")
        name = check_name(name.strip())
        with engine.store.edit():
            if name in self.names():
                abort(409, f"There is already a {self.noun} {name!r}. Edit it, or choose another name.")
            self.write(name, values)
        return self.get(name)

    def update(self, name: str, changes: Mapping[str, Json]) -> Item:
        with engine.store.edit():
            self.write(self._known(name), changes)
        return self.get(name)

    def delete(self, name: str) -> None:
        self.remove(self._known(name))


class Variables(Kind):
    noun, key, fields = "variable", "key", ("value", "description")

    def show(self, names: list[str]) -> list[Item]:
        return [
            {"key": name, "value": hidden(engine.get_secret(self.noun, name), name), "is_encrypted": True}
            | {"description": engine.get_secret(DESCRIPTION, name)}
            for name in names
        ]

    def write(self, name: str, changes: Mapping[str, Json]) -> None:
        old = engine.get_secret(self.noun, name)
        if (value := changes.get("value", old)) is None:
            raise TinyflowError(f"Variable {name!r} needs a value.")
        text = value if isinstance(value, str) else json.dumps(value)
        engine.set_secret(self.noun, name, restored(text, old, name))
        if "description" in changes:
            engine.set_secret(DESCRIPTION, name, str(changes["description"] or "") or None)

    def remove(self, name: str) -> None:
        with engine.store.edit():
            super().remove(name)
            engine.set_secret(DESCRIPTION, name, None)


class Connections(Kind):
    noun, key, fields = "connection", "connection_id", FIELDS

    def _read(self, name: str) -> Item:
        text = engine.get_secret(self.noun, name)
        connection = Connection.parse(name, text) if text else Connection(name)
        return {field: getattr(connection, field) for field in FIELDS}

    def show(self, names: list[str]) -> list[Item]:
        return [
            {self.key: name} | {field: hidden(value, field) for field, value in self._read(name).items()}
            for name in names
        ]

    def write(self, name: str, changes: Mapping[str, Json]) -> None:
        values = self._read(name)
        for field, value in changes.items():
            given = json.dumps(value) if field == "extra" and isinstance(value, dict) else value
            values[field] = None if given == "" else restored(given, values[field], field)
        engine.set_secret(self.noun, name, checked_connection(name, values).as_json())


class Pools(Kind):
    noun, key, fields = "pool", "name", ("slots", "description")

    def names(self) -> list[str]:
        return sorted(pool.name for pool in engine.pools())

    def show(self, names: list[str]) -> list[Item]:
        pools, use, items = {pool.name: pool for pool in engine.pools()}, reads.pool_use(), []
        for pool in map(pools.__getitem__, names):
            used = {f"{state}_slots": use[pool.name][state] for state in ("running", "queued", "scheduled", "deferred")}
            occupied = used["running_slots"] + used["queued_slots"]
            items.append(
                {"name": pool.name, "slots": pool.slots, "description": pool.description, "include_deferred": False}
                | {"occupied_slots": occupied, "open_slots": -1 if pool.slots < 0 else pool.slots - occupied, **used}
            )
        return items

    def write(self, name: str, changes: Mapping[str, Json]) -> None:
        values = {**(self.get(name) if name in self.names() else {}), **changes}
        slots = whole_number(values.get("slots", ""), "The number of slots", -1)
        engine.set_pool(name, slots, str(values.get("description") or ""))

    def remove(self, name: str) -> None:
        if name == "default_pool":
            raise TinyflowError("The default pool cannot be deleted. Resize it instead.")
        engine.set_pool(name, None)


KINDS: dict[str, Kind] = {"variables": Variables(), "connections": Connections(), "pools": Pools()}
ANY_KIND = f"<any({', '.join(KINDS)}):plural>"
