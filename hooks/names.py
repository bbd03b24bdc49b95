"""For type checkers: the names that `tinyflow` loads on first use. A test keeps it in step with the `NAMES` tables."""

from tinyflow_hooks.base import BaseHook as BaseHook
from tinyflow_hooks.databases import MySqlHook as MySqlHook, PostgresHook as PostgresHook, SqliteHook as SqliteHook
from tinyflow_hooks.files import FileTransferOperator as FileTransferOperator, FSHook as FSHook
from tinyflow_hooks.http import HttpHook as HttpHook, HttpOperator as HttpOperator, HttpSensor as HttpSensor
from tinyflow_hooks.process import SubprocessHook as SubprocessHook
from tinyflow_hooks.smtp import EmailOperator as EmailOperator, SmtpHook as SmtpHook, send_email as send_email
from tinyflow_hooks.sql import (
    SQLExecuteQueryOperator as SQLExecuteQueryOperator,
    SqlHook as SqlHook,
    SqlSensor as SqlSensor,
)
from tinyflow_hooks.storage import ObjectStoragePath as ObjectStoragePath
