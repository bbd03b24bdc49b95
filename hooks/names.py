"""For type checkers: the names that `tinyflow` loads on first use. A test keeps it in step with the `NAMES` tables."""

from tinyflow_hooks.base import BaseHook as BaseHook
from tinyflow_hooks.http import HttpHook as HttpHook, HttpOperator as HttpOperator, HttpSensor as HttpSensor
from tinyflow_hooks.smtp import EmailOperator as EmailOperator, SmtpHook as SmtpHook, send_email as send_email
