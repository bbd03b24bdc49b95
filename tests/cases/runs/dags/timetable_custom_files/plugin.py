"""The plugin that Airflow needs in order to store the timetable."""

from airflow.plugins_manager import AirflowPlugin

from timetable_custom_files.table import EveryFewDays


class Plugin(AirflowPlugin):
    name = "every_few_days"
    timetables = (EveryFewDays,)
