"""Macros, pendulum methods and date helpers that real files use."""

from datetime import datetime

from airflow import DAG, macros
from airflow.configuration import conf
from airflow.decorators import task
from airflow.utils import timezone
from airflow.utils.dates import days_ago

from case_support import observer, outcome

seen = observer(__file__)

CASE = {"env": {"AIRFLOW__CASE_MACROS__SIZE": "3", "AIRFLOW__CASE_MACROS__ON": "True"}}
EXPRESSIONS = [
    "macros.ds_add(ds, -5)",
    "macros.ds_format(ds, '%Y-%m-%d', '%d/%m/%y')",
    "macros.datetime(2024, 1, 2) + macros.timedelta(hours=1)",
    "logical_date + macros.dateutil.relativedelta.relativedelta(months=-1, day=31)",
    "macros.dateutil.parser.parse('2024-02-03').weekday()",
    "macros.json.dumps({'a': none})",
    "macros.uuid.UUID(int=1)",
    "macros.time.strftime('%Y', macros.time.gmtime(0))",
    "macros.random() < 1",
    "logical_date",
    "logical_date.subtract(days=1).start_of('month').to_date_string()",
    "logical_date.in_timezone('Asia/Tokyo').format('YYYY/MM/DD HH')",
    "execution_date.int_timestamp",
    "execution_date - macros.timedelta(days=1)",
    "data_interval_end.replace(day=1) | ds_nodash",
    "none | ds",
    "conf.get('case_macros', 'size')",
]
with DAG("macros_and_date_helpers", start_date=datetime(2024, 1, 1), schedule=None):

    @task
    def report(rendered):
        for expression, text in zip(EXPRESSIONS, rendered):
            seen(expression, text)
        seen("ds_add", macros.ds_add("2024-02-28", 2))
        then = days_ago(2, hour=3)
        seen("days_ago", [(timezone.utcnow().date() - then.date()).days, then.time().isoformat(), then.utcoffset()])
        seen(
            "timezone",
            [
                timezone.datetime(2024, 1, 2),
                timezone.parse("2024-01-02 03:04"),
                timezone.coerce_datetime(datetime(2024, 1, 2)),
                timezone.make_naive(timezone.parse("2024-01-02T03:00+02:00")),
            ],
        )
        seen(
            "conf",
            [
                conf.getint("case_macros", "size"),
                conf.getboolean("case_macros", "on"),
                conf.get("case_macros", "absent", fallback="x"),
                outcome(lambda: conf.get("case_macros", "absent")),
            ],
        )

    report([f"{{{{ {expression} }}}}" for expression in EXPRESSIONS])
