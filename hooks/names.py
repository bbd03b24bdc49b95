"""For type checkers: the names that `tinyflow` loads on first use. A test keeps it in step with the `NAMES` tables."""

from tinyflow_hooks.base import BaseHook as BaseHook
