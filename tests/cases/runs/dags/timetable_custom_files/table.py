"""A timetable whose intervals are some days long."""

from datetime import timedelta

from airflow.timetables.base import DagRunInfo, DataInterval, Timetable


class EveryFewDays(Timetable):
    def __init__(self, days):
        self.days = days

    def serialize(self):
        return {"days": self.days}

    @classmethod
    def deserialize(cls, data):
        return cls(data["days"])

    def infer_manual_data_interval(self, *, run_after):
        end = run_after.start_of("day")
        return DataInterval(end.subtract(days=self.days), end)

    def next_dagrun_info(self, *, last_automated_data_interval, restriction):
        start = last_automated_data_interval.end if last_automated_data_interval else restriction.earliest
        if start > restriction.latest:
            return None
        return DagRunInfo.interval(start, start + timedelta(days=self.days))
