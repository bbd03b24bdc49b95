"""The secrets in the environment and the settings, which a task can print without ever asking for them."""

from __future__ import annotations

import functools
import os
import posix
from collections.abc import Iterator

from tinyflow import AirflowException, Settings
from tinyflow_plugins.connections.sensitive import SHORTEST, secrets_in, spellings

# Of names that are not ours, only the end counts: PASSWORD_STORE_DIR and token_lifetime hold no secret.
ENDINGS = tuple("password passwd passphrase secret token webhook webhook_url".split())
ENDINGS += ("api_key", "access_key", "secret_key", "private_key", "fernet_key", "mysql_pwd")
_OF_THE_TRY = (b"AIRFLOW_CTX_", b"TINYFLOW_TRY", b"TINYFLOW_SPAWNED", b"AIRFLOW_HOME")


def _in_connection(text: str, settings: Settings) -> Iterator[str]:
    from tinyflow_plugins.connections.connection import Connection

    yield from secrets_in(text, "", settings)
    try:
        secrets = Connection.parse("", text).secrets(settings)
    except AirflowException:  # There is no telling which part is the password.
        secrets = spellings(text)
    # In the text itself, a secret may be spelt with other escapes than ours.
    yield from (secret for secret in (*secrets, text) if secrets and len(secret) >= SHORTEST)


def _is_likely(name: str, text: str) -> bool:
    return "_VAR_" in name or "_CONN_" in name or "@" in text or "{" in text or name.lower().endswith(ENDINGS)


@functools.lru_cache(256)
def _in_entry(name: str, text: str, settings: Settings) -> tuple[str, ...]:
    if name.startswith(("TINYFLOW_CONN_", "AIRFLOW_CONN_")):
        return tuple(_in_connection(text, settings))
    if name.startswith(("TINYFLOW_VAR_", "AIRFLOW_VAR_")):
        return tuple(secrets_in(text, name.split("_", 2)[2], settings))
    return tuple(secrets_in(text, "", settings, is_secret=name.lower().endswith(ENDINGS)))


@functools.lru_cache(8)
def _in_settings(settings: Settings) -> list[tuple[str, str]]:
    return [(option[1], given[0]) for option in settings.options() if (given := settings.lookup(*option))]


@functools.lru_cache(4)
def _in_environment(environment: tuple[tuple[bytes, bytes], ...], settings: Settings) -> frozenset[str]:
    entries = [(os.fsdecode(name), os.fsdecode(text)) for name, text in environment] + _in_settings(settings)
    secrets = {secret for entry in entries if _is_likely(*entry) for secret in _in_entry(*entry, settings)}
    if database_url := settings.get("database", "url"):
        from tinyflow_plugins.connections.database_url import secrets_in_url

        secrets.update(secrets_in_url(database_url))
    return frozenset(secrets)


def ambient_secrets(settings: Settings) -> frozenset[str]:
    """Each try has variables of its own, which hold no secret and would keep the last answer from being used."""
    entries = posix.environ.copy().items()  # The dict behind `os.environ`, which is much quicker to go through.
    environment = tuple(entry for entry in entries if not entry[0].startswith(_OF_THE_TRY))
    return _in_environment(environment, settings)
