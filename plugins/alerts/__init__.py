"""Tells people when runs fail, recover, or are late or slow."""

NAMES = {"outbox": "send_alert"}
