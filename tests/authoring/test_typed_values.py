"""What people type, and what a home sets, is taken as meant or refused."""

import random
from datetime import UTC, datetime, timedelta, timezone

import pytest

from tinyflow import DAG, AirflowException, EmptyOperator, Engine, to_aware

DATES = {
    "2024-03-05T00:00:00+00:00": [
        *("2024-03-05", "2024-3-5", "2024/03/05", "2024.3.5", "20240305", " 2024-03-05\r\n", "2024-W10-2"),
        *("5 March 2024", "5-mar-2024", "Mar 5, 2024", "2024-03-05 12:00 am"),
    ],
    "2024-03-05T06:30:00+00:00": [
        *("2024-03-05 06.30", "2024-03-05 6:30", "2024-03-05t06:30z", "2024-03-05  06:30:00 UTC", "20240305T0630"),
        *("2024-03-05 06.30.00", "2024-03-05_06:30", "5 Mar 2024, 6:30 AM"),
    ],
    "2024-03-05T18:30:07.250000+02:00": ["2024-03-05T18:30:07,25+02", "2024-03-05 6:30:07.25 pm +0200"],
    "2024-03-05T00:00:00+02:00": ["2024-03-05+02:00"],
}


@pytest.mark.parametrize(("text", "meant"), [(text, meant) for meant, texts in DATES.items() for text in texts])
def test_a_typed_date_is_read_as_meant(text, meant):
    assert to_aware(text, UTC).isoformat() == meant


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("05/03/2024", "which is the day"),
        ("5.3.24", "which is the day"),
        ("2024-03-05 06.5", "not a date"),
        ("2024-03-05 06:30.5", "not a date"),
        ("2024-03-05 06:30 02:00", "not a date"),
        ("2024-03-05-06:30", "a time or a zone"),
        ("2024-03-05 06-12", "a time or a zone"),
        ("2024-03-05 06:00+00:99", "not a date"),
        ("05030324", "not a date"),
        ("2024-03-05 13:00 pm", "not a date"),
        ("2024-02-30", "day is out of range|day 30 must be"),
        ("5 Smarch 2024", "no month Smarch"),
    ],
)
def test_a_date_that_is_in_doubt_is_refused(text, cause):
    with pytest.raises(AirflowException, match=cause):
        to_aware(text, UTC)


def test_whatever_python_writes_is_read_back():
    generator = random.Random(1)
    for _ in range(500):
        zone = timezone(timedelta(minutes=generator.randrange(-800, 800)))
        moment = datetime.fromtimestamp(generator.uniform(0, 4e9), zone)
        assert to_aware(moment.isoformat(generator.choice("T "))) == moment


def test_a_dag_object_takes_the_settings_of_the_home_that_it_is_added_to(home, tmp_path, clock):
    settings = "[core]\ndefault_timezone = Asia/Tokyo\nmax_active_runs_per_dag = 2\nmax_active_tasks_per_dag = 3"
    other = home.write("../other/tinyflow.cfg", settings).parent
    with DAG("open", schedule="0 9 * * *", start_date=datetime(2024, 6, 20)) as left_open:
        EmptyOperator(task_id="work")
        EmptyOperator(task_id="late", start_date=datetime(2024, 7, 1))
    with DAG("set", schedule="0 9 * * *", start_date=datetime(2024, 6, 20, tzinfo=UTC), max_active_runs=5) as chosen:
        EmptyOperator(task_id="work")
    chosen.max_active_tasks = 7
    with Engine(other, clock) as engine:
        engine.add(left_open)
        engine.add(chosen)

        def facts(dag_id):
            dag, (slot,) = engine.dag(dag_id), engine.slots(dag_id, 1)
            return f"{slot.logical_date:%d %H}", dag.details["max_active_runs"], engine.graph(dag).max_active_tasks

        assert (facts("open"), facts("set")) == (("20 00", 2, 3), ("20 09", 5, 7))
        nodes = engine.graph(engine.dag("open")).nodes
    assert (nodes["work"].start_date, nodes["late"].start_date) == (None, to_aware("2024-06-30T15:00Z").timestamp())
