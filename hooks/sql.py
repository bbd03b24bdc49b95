"""SQL through any DB-API driver. Values are bound, and one call is one transaction."""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import closing
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Unpack

from tinyflow import AirflowException, AirflowFailException, BaseOperator, Context
from tinyflow_hooks.base import BaseHook
from tinyflow_hooks.sql_values import json_text, plain_row, plain_value, rows_of
from tinyflow_plugins.connections.connection import Connection
from tinyflow_plugins.sensors.base import DeferrableSensor
from tinyflow_plugins.sensors.times import TimeDeltaTrigger

if TYPE_CHECKING:
    from tinyflow_hooks.options import QueryOptions, SqlSensorOptions
    from tinyflow_plugins.operators.options import OperatorOptions

Handler = Callable[[Any], Any]
COMMENT = r"--[^\n]*|/\*.*?\*/"


def fetch_all_handler(cursor: Any) -> list[Any] | None:
    return list(cursor.fetchall()) if cursor.description else None


def fetch_one_handler(cursor: Any) -> Any:
    return cursor.fetchone() if cursor.description else None


class SqlHook(BaseHook):
    """A database. A subclass implements `get_conn`, and sets what is different in its dialect."""

    conn_name_attr = "conn_id"
    default_conn_name = "default"
    placeholder = "%s"
    name_quote = '"'
    comment = COMMENT
    quoted = r"'[^']*'|\"[^\"]*\""  # Text in which a semicolon ends nothing.

    def __init__(
        self, conn_id: str | None = None, *, database: str | None = None, schema: str | None = None, **named_id: str
    ) -> None:
        super().__init__()
        unknown = named_id.keys() - {self.conn_name_attr}
        if unknown:
            raise TypeError(f"{type(self).__name__} has no argument {min(unknown)!r}.")
        self.conn_id = conn_id or named_id.get(self.conn_name_attr) or self.default_conn_name
        self.database = database or schema
        setattr(self, self.conn_name_attr, self.conn_id)

    def set_autocommit(self, conn: Any, autocommit: bool) -> None:
        conn.autocommit = autocommit

    def begin(self, conn: Any, statements: Sequence[str]) -> None:
        """Open a transaction, if the driver does not."""

    def execute(self, cursor: Any, statement: str, parameters: Any) -> None:
        if parameters:
            cursor.execute(statement, parameters)
        else:
            cursor.execute(statement)

    def adapt(self, value: Any) -> Any:
        """A value of a built-in type, as the driver needs it for a placeholder."""
        return json_text(value) if isinstance(value, dict) else value

    def adapt_cell(self, value: Any) -> Any:
        """As `adapt`, for a value that is known to go into a column."""
        return self.adapt(value)

    def _adapt_parameters(self, parameters: Any) -> Any:
        if parameters is None:
            return None
        if isinstance(parameters, Set):
            raise AirflowException("The parameters are a set, which has no order. Give a list, a tuple or a dict.")
        values = plain_value(parameters)
        if isinstance(values, dict):
            return {name: self.adapt(value) for name, value in values.items()}
        if not isinstance(values, list | tuple):
            values = [values]
        return tuple(map(self.adapt, values))

    def is_complete(self, statement: str) -> bool:
        """Whether the semicolon that this ends with is the statement's own."""
        return True

    def split(self, sql: str) -> list[str]:
        """The statements in a script. Those that are only comments are left out."""
        statements = []
        start = 0
        for token in re.finditer(f"{self.comment}|{self.quoted}|;", sql, re.DOTALL):
            if token[0] == ";" and self.is_complete(sql[start : token.end()]):
                statements.append(sql[start : token.start()])
                start = token.end()
        blank = re.compile(rf"(?:\s|(?!/\*!)(?>{self.comment}))*+", re.DOTALL)
        return [text.strip() for text in (*statements, sql[start:]) if not blank.fullmatch(text)]

    def _statements(self, sql: str | Iterable[str], split_statements: bool) -> list[str]:
        texts = [sql] if isinstance(sql, str) else list(sql)
        if split_statements:
            texts = [statement for text in texts for statement in self.split(text)]
        return [text for text in texts if text.strip()]

    def run(
        self,
        sql: str | Iterable[str],
        autocommit: bool = False,
        parameters: Any = None,
        handler: Handler | None = None,
        split_statements: bool = False,
        return_last: bool = True,
    ) -> Any:
        """Run statements. `handler(cursor)` makes the result of each; for one text, only the last is returned."""
        statements = self._statements(sql, split_statements)
        if not statements:
            raise AirflowException("There is no SQL statement to run.")
        parameters = self._adapt_parameters(parameters)
        results = []
        with closing(self.get_conn()) as conn:  # Closing without a commit rolls back.
            if autocommit:
                self.set_autocommit(conn, True)
            else:
                self.begin(conn, statements)
            with closing(conn.cursor()) as cursor:
                for statement in statements:
                    self.log.info("Running: %s", statement)
                    self.execute(cursor, statement, parameters)
                    results.append(handler(cursor) if handler else None)
            conn.commit()
        if not handler:
            return None
        if isinstance(sql, str) and (return_last or not split_statements):
            return results[-1]
        return results

    def get_records(self, sql: str | Iterable[str], parameters: Any = None) -> Any:
        return self.run(sql, parameters=parameters, handler=fetch_all_handler)

    def get_first(self, sql: str | Iterable[str], parameters: Any = None) -> Any:
        return self.run(sql, parameters=parameters, handler=fetch_one_handler)

    def get_df(self, sql: str, parameters: Any = None) -> Any:
        """The rows as a pandas DataFrame."""
        import pandas

        def frame(cursor: Any) -> Any:
            columns = [column[0] for column in cursor.description]
            return pandas.DataFrame.from_records(list(cursor.fetchall()), columns=columns, coerce_float=True)

        return self.run(sql, parameters=parameters, handler=frame)

    get_pandas_df = get_df

    def quote(self, name: str) -> str:
        """A column's name as SQL. One in mixed case is left for the database to fold, as it would be if typed."""
        mark = self.name_quote
        is_quoted = re.fullmatch(f"{mark}[^{mark}]+{mark}", name)
        if not (is_quoted or (name.isidentifier() and not name.islower())):
            name = mark + name.replace(mark, mark * 2) + mark
        return name.replace("%", "%%") if self.placeholder == "%s" else name

    def upsert(self, insert: str, columns: Sequence[str], key: Sequence[str]) -> str:
        """An INSERT statement, changed to replace the rows that are in its way."""
        return "REPLACE" + insert.removeprefix("INSERT")

    def insert_rows(
        self,
        table: str,
        rows: Iterable[Iterable[Any]],
        target_fields: Iterable[str] | None = None,
        commit_every: int = 0,
        replace: bool = False,
        *,
        replace_index: str | Sequence[str] = (),
    ) -> int:
        """Insert rows and give their number: all or none of them, unless `commit_every` is given."""
        columns = [] if target_fields is None else [self.quote(name) for name in target_fields]
        if isinstance(replace_index, str):
            replace_index = [replace_index]
        key = [self.quote(name) for name in replace_index]
        target = ".".join(self.quote(part) for part in table.split("."))
        if columns:
            target += f" ({', '.join(columns)})"
        count = 0
        with closing(self.get_conn()) as conn, closing(conn.cursor()) as cursor:
            for batch in self._batches(rows, commit_every or 1000):
                placeholders = ", ".join([self.placeholder] * len(batch[0]))
                statement = f"INSERT INTO {target} VALUES ({placeholders})"
                if replace:
                    statement = self.upsert(statement, columns, key)
                cursor.executemany(statement, batch)
                count += len(batch)
                if commit_every:
                    conn.commit()
            conn.commit()
        self.log.info("Inserted %d rows into %s.", count, table)
        return count

    def _batches(self, rows: Iterable[Iterable[Any]], size: int) -> Iterator[list[tuple[Any, ...]]]:
        remaining = iter(rows_of(rows))
        while batch := list(itertools.islice(remaining, size)):
            yield [tuple(map(self.adapt_cell, plain_row(row))) for row in batch]

    def probe(self) -> None:
        self.get_first("SELECT 1")


class _Query(BaseOperator):
    """The arguments that the operator and the sensor share."""

    template_fields: Sequence[str] = ("sql", "parameters", "conn_id", "database", "hook_params")
    template_ext: Sequence[str] = (".sql",)

    def __init__(
        self,
        *,
        sql: Any,
        conn_id: str,
        parameters: Any = None,
        database: str | None = None,
        hook_params: Mapping[str, Any] | None = None,
        **kwargs: Unpack[OperatorOptions],
    ) -> None:
        super().__init__(**kwargs)
        self.sql = sql
        self.conn_id = conn_id
        self.parameters = parameters
        self.database = database
        self.hook_params = hook_params

    def get_db_hook(self) -> Any:
        """The connection hook: the bundled one if this database has one, and otherwise a plugin's or a provider's."""
        options = {"database": self.database} if self.database else {}
        options.update(self.hook_params or {})
        connection = Connection.get(self.conn_id)
        hook = connection.get_hook(hook_params=options, prefer_bundled=True)
        if not hasattr(hook, "get_records"):
            raise AirflowException(
                f"Connection {self.conn_id!r} has the type {connection.conn_type}, not a database's."
            )
        return hook


class SQLExecuteQueryOperator(_Query):
    """Runs SQL, or the `.sql` file that it names, and returns the rows."""

    def __init__(
        self,
        *,
        autocommit: bool = False,
        handler: Handler = fetch_all_handler,
        split_statements: bool = False,
        return_last: bool = True,
        show_return_value_in_logs: bool = False,
        **kwargs: Unpack[QueryOptions],
    ) -> None:
        super().__init__(**kwargs)
        self.autocommit = autocommit
        self.handler = handler
        self.split_statements = split_statements
        self.return_last = return_last
        self.show_return_value_in_logs = show_return_value_in_logs

    def execute(self, context: Context) -> Any:
        is_wanted = self.do_xcom_push or self.handler is not fetch_all_handler or self.show_return_value_in_logs
        result = self.get_db_hook().run(
            self.sql,
            handler=self.handler if is_wanted else None,
            autocommit=self.autocommit,
            parameters=self.parameters,
            split_statements=self.split_statements,
            return_last=self.return_last,
        )
        if self.show_return_value_in_logs:
            self.log.info("The result: %s", result)
        return result


class SqlSensor(DeferrableSensor, _Query):
    """Waits until the first cell of a query is true, or passes `success`. It fails if that passes `failure`."""

    template_fields = _Query.template_fields
    template_ext = _Query.template_ext

    def __init__(
        self,
        *,
        success: Callable[[Any], Any] = bool,
        failure: Callable[[Any], Any] | None = None,
        selector: Callable[[Any], Any] = operator.itemgetter(0),
        fail_on_empty: bool = False,
        **kwargs: Unpack[SqlSensorOptions],
    ) -> None:
        super().__init__(**kwargs)  # type: ignore[misc]  # The first base hands the rest to the second.
        self.success = success
        self.failure = failure
        self.selector = selector
        self.fail_on_empty = fail_on_empty

    def poke(self, context: Context) -> bool:
        row = self.get_db_hook().get_first(self.sql, self.parameters)
        if not row:
            if self.fail_on_empty:
                raise AirflowFailException("The query gave no rows, and fail_on_empty is set.")
            return False
        if self.failure and self.failure(self.selector(row)):
            raise AirflowFailException(f"The query gave {self.selector(row)!r}, which means failure.")
        return bool(self.success(self.selector(row)))

    def trigger(self, context: Context) -> TimeDeltaTrigger:
        return TimeDeltaTrigger(timedelta(seconds=self.poke_interval))
