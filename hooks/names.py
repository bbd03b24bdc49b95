"""For type checkers: the connection hooks that `tinyflow` loads on first use. A test keeps it in step with `NAMES`."""

from tinyflow_hooks.base import BaseHook as BaseHook
