"""`tinyflow airflow import --from-db`, on what real Airflows left in their databases."""

import json
import pickle
import sqlite3
from contextlib import closing
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from urllib.parse import quote

import pytest
from cryptography.fernet import Fernet
from left_airflow import LeftAirflow, assert_it_goes_on, load_recording
from real_airflow import CONF, FERNET_KEY, PASSWORD
from web import client_of

from tinyflow import AirflowException
from tinyflow_plugins.cutover.database import SqliteFile
from tinyflow_plugins.cutover.source import Airflow

pytestmark = pytest.mark.slow


@pytest.fixture(params=[2, 3])
def left(request, home, monkeypatch):
    return LeftAirflow.recorded(home, monkeypatch, request.param)


@pytest.fixture
def two(home, monkeypatch):
    return LeftAirflow.recorded(home, monkeypatch, 2)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_all_goes_on_where_airflow_stopped(left):
    before = Path(left.url).read_bytes()
    said = left.bring()
    assert "1 Connection, 1 Variable, 1 pool" in said
    assert "stuck scheduled__" in said.partition("were at work on Airflow")[2]
    assert Path(left.url).read_bytes() == before
    stored = b"".join(contents(left.home.path).values())
    assert PASSWORD.encode() not in stored
    assert CONF["password"].encode() not in stored
    assert_it_goes_on(left)
    assert "nothing new" in left.bring()
    assert left.go_on() == []
    left.sql("UPDATE dag SET is_paused = 1 WHERE dag_id = 'daily'")  # It is ours by now.
    left.bring()
    assert left.paused() == set()


def test_a_dry_run_changes_nothing(two):
    before = contents(two.home.path)
    planned = two.bring("--dry-run")
    assert contents(two.home.path) == before
    runs = two.sql("SELECT count(*) FROM dag_run")[0][0]
    tasks = two.sql("SELECT count(*) FROM task_instance")[0][0]
    assert f"1 Connection, 1 Variable, 1 pool, {runs} runs, {tasks} task instances, 2 asset events" in planned
    assert f"{runs} runs, {tasks} task instances" in two.bring()
    two.sql("INSERT INTO variable (key, val, is_encrypted) VALUES ('later', 'x', 0)")
    assert ": 1 Variable." in two.bring("--dry-run")
    assert two.home.engine().secret_keys("variable") == ["region"]


def test_while_airflow_runs_nothing_is_unpaused_and_a_second_call_follows_it(left):
    left.beat(datetime.now(UTC) + timedelta(minutes=10))
    assert "Airflow is still running" in left.bring()
    assert left.go_on(days=1) == []
    left.clock.advance(days=-1)
    left.sql("UPDATE task_instance SET state = 'success', end_date = start_date WHERE task_id = 'hang'")
    left.beat(datetime(2020, 1, 1, tzinfo=UTC))
    assert ": 1 run, 5 task instances" in left.bring()
    assert left.paused() == {"resting"}
    assert [note for note in left.go_on(hours=1) if "202" not in note] == ["last", "retrying 2"]
    left.home.engine().trigger("late_producer")
    assert "needs_both 2" in left.go_on()


def test_a_second_call_undoes_nothing_that_was_done_here(two):
    two.bring()
    engine = two.home.engine(clock=two.clock)
    engine.set_secret("variable", "region", "south")
    engine.set_secret("connection", "shop", None)
    engine.pause("daily")
    engine.delete_runs(engine.runs("every"))
    engine.mark(engine.get_run("broken"), "success")
    two.sql("UPDATE variable SET val = 'east', is_encrypted = 0")
    two.sql("UPDATE slot_pool SET slots = 3 WHERE pool = 'narrow'")
    two.sql("UPDATE dag SET is_paused = 1 WHERE dag_id = 'berlin'")
    two.sql("UPDATE dag_run SET state = 'queued' WHERE dag_id = 'broken'")
    said = two.bring()
    assert ": 1 pool, 1 paused DAG." in said
    assert "variable region" in said
    assert "broken scheduled__" in said.partition("Ours were kept")[2]
    assert (engine.get_secret("variable", "region"), engine.secret_keys("connection")) == ("south", [])
    assert two.paused() == {"resting", "daily", "berlin"}
    assert (engine.runs("every"), engine.get_run("broken").state) == ([], "success")


def test_a_dag_that_does_not_load_yet_keeps_its_place(two):
    file = two.home.path / "dags/week.py"
    source = file.read_text()
    file.write_text("import airflow, not_installed_yet")
    assert "daily" in two.bring(status=1).partition("do not load here")[2]
    file.write_text(source)
    engine = two.home.engine(clock=two.clock)
    engine.discover()
    assert len(two.paused()) == len(engine.dags())
    assert engine.slots("daily", 1)[0].logical_date == two.start + timedelta(days=7)
    two.bring()
    assert_it_goes_on(two)


def test_a_dag_that_would_run_at_other_times_is_not_unpaused(home, monkeypatch):
    three = LeftAirflow.recorded(home, monkeypatch, 3)
    home.write("tinyflow.cfg", "[scheduler]\ncreate_cron_data_intervals = True")
    assert "daily" in three.bring(status=1).partition("at other times")[2]
    assert three.paused() == {"resting", "daily", "berlin", "blocked"}


def test_a_dag_that_has_a_schedule_on_only_one_side_is_not_unpaused(two):
    (manual,) = two.sql("SELECT dag_id FROM dag WHERE timetable_description LIKE 'Never%' AND NOT is_paused")[0]
    two.sql("UPDATE dag SET timetable_description = '', next_dagrun = '2030-01-01 00:00:00' WHERE dag_id = ?", manual)
    two.sql("UPDATE dag SET timetable_description = 'Never', next_dagrun = NULL WHERE dag_id = 'daily'")
    assert "at other times" in two.bring(status=1)
    assert two.paused() == {"resting", "daily", manual}


def test_a_run_from_before_an_edit_can_be_cleared(two):
    for table in ("task_instance", "xcom"):
        two.sql(f"UPDATE {table} SET task_id = 'old_name' WHERE task_id = 'choose'")
    two.bring()
    engine = two.home.engine(clock=two.clock)
    broken = engine.get_run("broken")
    page = client_of(engine).get(f"/dags/broken/runs/{quote(broken.run_id)}/tasks/old_name")
    assert (page.status_code, "old_name" in page.text) == (200, True)
    engine.clear(broken, engine.unsuccessful(broken))
    assert "load [2, 4] nörth" in two.go_on()
    assert (broken.task("choose").state, broken.task("old_name").state) == ("success", "removed")
    assert two.home.notes().count("extract") == 1


def test_the_key_is_found_in_the_project_and_a_wrong_one_changes_nothing(two):
    before = contents(two.home.path)
    assert "secrets are encrypted" in two.bring(key=None, status=1)
    assert "does not open" in two.bring(key=Fernet.generate_key().decode(), status=1)
    assert "no Fernet key" in two.bring(key="hunter2", status=1)
    assert contents(two.home.path) == before
    older = Fernet.generate_key()
    two.sql("UPDATE variable SET val = ?", Fernet(older).encrypt(b"west").decode())
    two.home.write("airflow.cfg", f"[core]\nfernet_key = {FERNET_KEY}\n")
    assert "variable region" in two.bring(key=None, status=1).partition("under another key")[2]
    assert ": 1 Variable." in two.bring(key=f"{FERNET_KEY}, {older.decode()}")


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_no_pickle_is_loaded(two, tmp_path):
    planted = pickle.dumps({"a": Planted(tmp_path / "planted")})
    plain = {"when": [date(2024, 1, 2)], "price": (Decimal("1.10"), None)}
    two.sql("UPDATE xcom SET value = ? WHERE task_id = 'first'", planted)
    two.sql("UPDATE xcom SET value = ? WHERE key = 'text'", pickle.dumps(plain))
    two.sql("UPDATE dag_run SET conf = ? WHERE dag_id = 'broken'", planted)
    said = two.bring()
    assert "stuck.first: a pickle of a " in said
    assert "broken scheduled__" in said.partition("no JSON object")[2]
    engine = two.home.engine()
    assert engine.get_run("broken").result("extract", key="text") == plain
    with pytest.raises(AirflowException, match="was not imported from Airflow"):
        engine.get_run("stuck").result("first")
    assert not (tmp_path / "planted").exists()


def test_an_xcom_that_holds_a_password_is_stored_encrypted(two):
    two.sql("UPDATE xcom SET value = ? WHERE task_id = 'first'", json.dumps({"dsn": PASSWORD}).encode())
    two.bring()
    run = two.home.engine().get_run("stuck")
    assert run.xcoms("first") == {"return_value": '{"dsn": "***"}'}
    assert run.result("first") == {"dsn": PASSWORD}


def test_an_xcom_that_a_backend_kept_is_read_through_it(left):
    backend = f"""
        from {"airflow.models.xcom" if left.generation == 2 else "airflow.sdk.bases.xcom"} import BaseXCom

        class Elsewhere(BaseXCom):
            @staticmethod
            def deserialize_value(result):
                return ["fetched", result.task_id, BaseXCom.deserialize_value(result)]
    """
    left.home.write("plugins/elsewhere.py", backend)
    left.home.write("airflow.cfg", "[core]\nxcom_backend = elsewhere.Elsewhere")
    address = json.dumps(f"s3://me:{PASSWORD}@kept")
    if left.generation == 2:
        left.sql("UPDATE xcom SET value = ?", address.encode())
    else:
        left.sql("UPDATE xcom_v2 SET value = ?", address)
    left.bring()
    left.home.write_dag("""
        with DAG("job"):
            @task
            def pull():
                from airflow.models import DagRun, XCom

                value = XCom.get_one(task_id="first", dag_id="stuck", run_id=DagRun.find("stuck")[0].run_id)
                note(*value[:2], value[2].startswith("s3://me:"), "***" in value[2])

            pull()
    """)
    left.home.cli("dags", "run", "job")
    assert left.home.notes()[-1] == "fetched first True False"
    assert "s3://me:***@kept" in left.home.engine().get_run("stuck").xcoms("first")["return_value"]


def test_what_tasks_keep_for_later_is_brought(home, monkeypatch):
    three = LeftAirflow.recorded(home, monkeypatch, 3)
    three.sql("INSERT INTO asset_state_store (asset_id, key, value) SELECT id, 'mark', '7' FROM asset")
    three.sql(
        "INSERT INTO task_state_store (dag_run_id, task_id, region_index, key, value) "
        """SELECT id, 'hang', -1, 'job', '"j-1"' FROM dag_run WHERE dag_id = 'stuck'"""
    )
    file = home.path / "dags/week.py"
    source = file.read_text().replace(
        "@task\n    def hang(given)", "@task(inlets=[ORDERS])\n    def hang(given, **all)"
    )
    kept = "all['task_state_store'].get('job'), all['asset_state_store'].get('mark')"
    file.write_text(source.replace('note("hang", given)', f'note("hang", {kept})'))
    three.bring()
    assert "hang j-1 7" in three.go_on()


def test_the_generation_comes_from_the_database(two):
    two.home.write("requirements.txt", "apache-airflow==3.0.1")
    assert "Airflow 2, says its database" in two.bring("--dry-run")
    two.home.write("tinyflow.cfg", "[core]\nairflow_version = 3")
    assert "schedules would differ" in two.bring(status=1)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("sqlite:////no/such/airflow.db", "no Airflow database at /no/such/airflow.db"),
        ("postgresql:/me:hunter2@db/airflow", "no Airflow database there"),
        ("postgresql://me:hunter2/x@db/airflow", "malformed"),
        ("mssql+pyodbc://me:hunter2@db/airflow", "'mssql'"),
        ("notes.txt", "not a database"),
        ("other.db", "no table dag_run"),
        ("old.db", "before 2.3"),
    ],
)
def test_what_is_no_database_of_airflows_is_refused(home, url, cause):
    home.write("notes.txt", "Some words that are no database. " * 9)
    for name, table in (("other.db", "shop"), ("old.db", "dag_run")):
        with closing(sqlite3.connect(home.path / name)) as connection:
            connection.execute(f"CREATE TABLE {table} (id)")
    before = contents(home.path)
    said = home.cli("airflow", "import", ".", "--from-db", url, status=1).stderr
    assert cause in said
    assert "hunter2" not in said
    assert contents(home.path) == before


@pytest.mark.parametrize("generation", [2, 3])
def test_the_tasks_of_some_runs_are_found_without_reading_those_of_the_others(tmp_path, generation):
    load_recording(generation, tmp_path / "airflow.db")
    database = SqliteFile(tmp_path / "airflow.db")
    with database.opened():
        airflow = Airflow(database)
        queries = []
        database._connection.set_trace_callback(queries.append)
        runs = range(200)
        for read in (airflow.task_summaries, airflow.tasks, airflow.earlier_tries, airflow.xcoms):
            list(read(runs))
        database._connection.set_trace_callback(None)
        steps = [row[3] for query in queries for row in database.rows(f"EXPLAIN QUERY PLAN {query}")]
    of_tasks = [step for step in steps if "task_instance_" in step and "history" not in step and " t " in step]
    assert len(of_tasks) >= 2 and all("run_id=?" in step for step in of_tasks)
