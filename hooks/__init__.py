"""Connection hooks: clients of outside systems."""

NAMES = {"base": "BaseHook"}
