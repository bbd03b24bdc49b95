"""Which names mark a value as a secret."""

from __future__ import annotations

from typing import Any

from tinyflow import current_settings, mask_secret

_WORDS = "access_token api_key apikey authorization passphrase passwd password private_key secret token"
_WORDS += " keyfile_dict service_account"


def is_sensitive(name: str) -> bool:
    extra = current_settings().get("core", "sensitive_var_conn_names", "").lower().replace(",", " ")
    return any(word in name.lower() for word in f"{_WORDS} {extra}".split())


def mask_sensitive(value: Any, name: str = "") -> None:
    """Mask a value whose name is sensitive, and any part of it that is under such a name."""
    if is_sensitive(name):
        mask_secret(value)
    elif isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            mask_sensitive(part, str(key))
