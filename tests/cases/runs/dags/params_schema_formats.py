"""Which values a Param's JSON Schema accepts, and how params reach a task."""

from datetime import datetime

from airflow import DAG
from airflow.decorators import task
from airflow.models.param import Param

from case_support import observer, outcome

seen = observer(__file__)

CHECKS = {
    "date": ({"type": "string", "format": "date"}, ["2024-03-05", "2024-13-05", "5 March"]),
    "date-time": (
        {"type": "string", "format": "date-time"},
        ["2024-03-05T06:07:08+00:00", "2024-03-05T06:07:08Z", "soon"],
    ),
    "email": ({"type": "string", "format": "email"}, ["a@example.com", "nobody"]),
    "own format": ({"type": "string", "format": "multiline"}, ["a\nb"]),
    "integer": ({"type": "integer", "minimum": 1, "exclusiveMaximum": 5}, [1, 5, 0, 2.0, True, "2"]),
    "number": ({"type": "number", "multipleOf": 0.5}, [1, 1.5, 1.2]),
    "nullable": ({"type": ["null", "string"], "minLength": 2, "pattern": "^a"}, [None, "ab", "a", "bb"]),
    "enum": ({"enum": ["a", 1]}, ["a", 1, "1", None]),
    "array": (
        {"type": "array", "items": {"type": "string"}, "minItems": 1, "uniqueItems": True},
        [["a"], [], [1], ["a", "a"]],
    ),
    "object": (
        {"type": "object", "required": ["k"], "properties": {"k": {"type": "boolean"}}},
        [{"k": True}, {}, {"k": 1}],
    ),
    "whole schema": ({"schema": {"anyOf": [{"const": 1}, {"type": "string"}]}}, [1, "x", 2]),
}
CASE = {"conf": {"required": 3, "optional": None}}
PARAMS = {
    "required": Param(type="integer"),
    "optional": Param("x", type=["null", "string"]),
    "day": Param("2024-01-01", type="string", format="date", title="Day", section="Dates"),
}
with DAG("params_schema_formats", start_date=datetime(2024, 1, 1), schedule=None, params=PARAMS):

    @task
    def report(params=None, dag=None):
        for name, (schema, values) in CHECKS.items():
            seen(name, [outcome(lambda schema=schema, value=value: Param(**schema).resolve(value)) for value in values])
        seen("params", dict(params))
        seen("on the dag", [dag.params["day"], dag.params.get_param("day").schema])

    report()
