"""SQL, against SQLite and real PostgreSQL and MariaDB servers. `.ci/setup/sql.sh` installs those."""

import glob
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager

import pytest
from conftest import wait_until
from servers import free_port

from tinyflow import AirflowException, Connection, MySqlHook, PostgresHook, SqliteHook

DRIVERS = os.environ.get("SQL_DRIVERS", "")
PASSWORD, IN_URI = "p@ss/wörd", "p%40ss%2Fw%C3%B6rd"


def postgres(folder, port):
    tools = max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default="") or shutil.which("initdb")
    if not tools:
        pytest.skip("PostgreSQL is not installed")
    with open(f"{folder}/password", "w") as file:
        file.write(PASSWORD)
    create = [
        tools,
        "-U",
        "me",
        "--pwfile",
        file.name,
        "-A",
        "scram-sha-256",
        "-E",
        "UTF8",
        "--no-locale",
        "-N",
        "data",
    ]
    serve = [tools.removesuffix("initdb") + "postgres", "-D", "data", "-F", "-k", "", "-h", "127.0.0.1", "-p", port]
    return create, serve, f"postgresql://me:{IN_URI}@127.0.0.1:{port}/postgres?sslmode=disable"


def mysql(folder, port):
    if not (server := shutil.which("mariadbd", path=os.environ["PATH"] + ":/usr/sbin")):
        pytest.skip("MariaDB is not installed")
    with open(f"{folder}/init.sql", "w") as file:
        file.write("SET NAMES utf8mb4;\nCREATE DATABASE shop CHARACTER SET utf8mb4;\n")
        file.write(f"GRANT ALL ON shop.* TO me@'127.0.0.1' IDENTIFIED BY '{PASSWORD}';\n")
    options = ["--no-defaults", f"--datadir={folder}/data", "--innodb-log-file-size=4M", "--skip-name-resolve"]
    listen = [f"--socket={folder}/socket", "--bind-address=127.0.0.1", f"--port={port}", f"--init-file={file.name}"]
    uri = f"mysql://me:{IN_URI}@127.0.0.1:{port}/shop?connect_timeout=20"
    return ["mariadb-install-db", *options, "--skip-test-db"], [server, *options, *listen], uri


@contextmanager
def running(kind, hook):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(DRIVERS) if DRIVERS else None
        pytest.importorskip({postgres: "psycopg", mysql: "pymysql"}[kind])
        create, serve, uri = kind(folder, str(free_port()))
        options = {"cwd": folder, "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:  # Neither server runs as root.
            shutil.chown(folder, "nobody")
            options["user"] = "nobody"
        subprocess.run(create, check=True, **options)
        with subprocess.Popen(serve, **options) as server:
            try:
                patch.setenv("TINYFLOW_HOME", f"{folder}/home")
                patch.setenv("TINYFLOW_CONN_DB", uri)
                wait_until(lambda: hook("db").test_connection()[0], 90)
                yield uri
            finally:
                server.send_signal(signal.SIGQUIT)


@pytest.fixture(scope="module", params=["sqlite", "postgres", "mysql"])
def uri(request, tmp_path_factory):
    if request.param == "sqlite":
        yield f"sqlite://{tmp_path_factory.mktemp('Sqlite')}/Shop.db"
    else:
        with running(*{"postgres": (postgres, PostgresHook), "mysql": (mysql, MySqlHook)}[request.param]) as uri:
            yield uri


@pytest.fixture
def hook(uri, home, monkeypatch):
    monkeypatch.setenv("TINYFLOW_CONN_DB", uri)
    home.env |= {"TINYFLOW_CONN_DB": uri} | ({"PYTHONPATH": DRIVERS} if DRIVERS else {})
    made = Connection.get("db").get_hook(prefer_bundled=True)
    made.run("DROP TABLE IF EXISTS item; CREATE TABLE item (n INTEGER PRIMARY KEY, name TEXT);")
    return made


def test_values_are_bound_and_stay_text(hook):
    draw = random.Random(5)
    pieces = ["'", '"', ";", "--", "\\", "%s", "%", "?", "é", "$$", "\n", "'); DROP TABLE item; --"]
    rows = [(n, "".join(draw.choices(pieces, k=6))) for n in range(50)]
    assert hook.insert_rows("item", iter(rows)) == 50
    assert hook.get_records("SELECT * FROM item ORDER BY n") == rows
    assert hook.get_first(f"SELECT n FROM item WHERE name = {hook.placeholder}", [rows[7][1]]) == (7,)


def test_a_failure_leaves_nothing_half_done(hook):
    with pytest.raises(Exception, match="absent"):
        hook.run("INSERT INTO item VALUES (1, 'a'); SELECT * FROM absent")
    with pytest.raises(Exception, match=r"(?i)unique|duplicate"):
        hook.insert_rows("item", [(n % 1500, "a") for n in range(1501)])
    assert hook.get_records("SELECT * FROM item") == []
    with pytest.raises(Exception, match="absent"):
        hook.run(["INSERT INTO item VALUES (1, 'a')", "SELECT * FROM absent"], autocommit=True)
    assert hook.get_records("SELECT * FROM item") == [(1, "a")]


def test_scripts_and_their_results(hook):
    script = "INSERT INTO item VALUES (1, 'a;''b'); -- it's; here\nSELECT name /* ; */ FROM item; -- the end"
    assert hook.get_records(script) == [("a;'b",)]
    each = hook.run("SELECT 1; SELECT 2;", handler=lambda c: c.fetchone(), split_statements=True, return_last=False)
    assert each == [(1,), (2,)]
    assert hook.get_df("SELECT * FROM item WHERE name LIKE 'a%'").to_dict("records") == [{"n": 1, "name": "a;'b"}]


def test_replacing_rows_and_odd_column_names(hook):
    odd = 'share % "of`'
    hook.run([f"ALTER TABLE item ADD {hook.quote(name).replace('%%', '%')} INTEGER" for name in (odd, "order")])
    for value in (1, 2):
        hook.insert_rows("item", [(1, value, value)], ["n", odd, "order"], replace=True, replace_index="n")
    assert hook.get_records("SELECT * FROM item") == [(1, None, 2, 2)]
    with pytest.raises(AirflowException, match="not a dict"):
        hook.insert_rows("item", [{"n": 2}])


def test_a_routine_is_not_split(hook, uri):
    routines = {
        "sqlite": "CREATE TRIGGER t AFTER INSERT ON item BEGIN UPDATE item SET name = 'x'; END",
        "mysql": "CREATE TRIGGER t BEFORE INSERT ON item FOR EACH ROW BEGIN SET NEW.name = 'x'; END;",
        "postgresql": "CREATE FUNCTION f() RETURNS trigger AS $$ BEGIN NEW.name = 'x'; RETURN NEW; END $$ "
        "LANGUAGE plpgsql; CREATE TRIGGER t BEFORE INSERT ON item FOR EACH ROW EXECUTE FUNCTION f()",
    }
    hook.run(routines[uri.partition(":")[0]], split_statements=True)
    hook.insert_rows("item", [(1, "a")])
    assert hook.get_first("SELECT name FROM item") == ("x",)


def test_bulk_copy_and_transactional_tables(hook, home):
    if isinstance(hook, PostgresHook):
        hook.copy_expert("COPY item FROM STDIN CSV", home.write("in.csv", "1,é\n"))
        hook.copy_expert("COPY item TO STDOUT CSV", home.path / "out.csv")
        assert (home.path / "out.csv").read_text() == "1,é\n"
    with pytest.raises(Exception, match="absent"):
        hook.run("DROP TABLE item; SELECT * FROM absent")
    if not isinstance(hook, MySqlHook):  # There, DROP commits.
        assert hook.get_first("SELECT count(*) FROM item")


def test_the_operator_and_sensor_in_a_scheduled_dag(hook, home):
    home.write("dags/load.sql", f"INSERT INTO item VALUES (1, '{{{{ ds }}}}'), (2, {hook.placeholder});")
    home.write(
        "dags/sql.py",
        """
        from datetime import datetime
        from tinyflow import DAG, SQLExecuteQueryOperator, SqlSensor

        with DAG("sql", schedule="@once", start_date=datetime(2024, 1, 1), default_args={"conn_id": "db"}):
            SQLExecuteQueryOperator(task_id="load", sql="load.sql", parameters=["it's {{ ds_nodash }}"])
            wait = SqlSensor(task_id="wait", sql="SELECT count(*) FROM item", poke_interval=0.05)
            wait >> SQLExecuteQueryOperator(task_id="read", sql="SELECT * FROM item ORDER BY n")
        """,
    )
    home.cli("scheduler", "--until-idle")
    assert home.engine().runs("sql")[0].result("read") == [(1, "2024-01-01"), (2, "it's 20240101")]


def test_testing_a_connection(hook, home, uri):
    home.cli("connections", "test", "db")
    home.env["TINYFLOW_CONN_DB"] = uri.replace(IN_URI, "wrong-password").replace("Shop.db", "absent.db")
    assert "wrong-password" not in home.cli("connections", "test", "db", status=1).stderr


def test_a_missing_driver_is_named(home, monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(AirflowException, match="pip install"):
        PostgresHook().get_conn()
    with pytest.raises(TypeError, match="postgres_conn_id"):
        SqliteHook(postgres_conn_id="db")
