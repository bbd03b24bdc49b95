"""Schedules, lengths of time and states, as people say them."""

from __future__ import annotations

import calendar
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, cast

from tinyflow import Json
from tinyflow_plugins.display import summary

_PRESETS = {"@once": "Once", "@continuous": "Continuously", "None": "When triggered", "@quarterly": "Quarterly"}


def count(amount: float, noun: str) -> str:
    return f"{amount:,g} {noun}{'s' * (amount != 1)}" if amount < 1e6 else f"{amount:,.0f} {noun}s"


def state_name(state: str | None) -> str:
    return (state or "not started").replace("_", " ")


def duration(seconds: float | None) -> str:
    return "" if seconds is None else summary.duration(max(seconds, 0)).replace(".0 ", " ").removesuffix(" 0 s")


def _listed(values: Sequence[int], name: Callable[[int], str] = str) -> str:
    """As in "Mon to Wed and Fri"."""
    names = []
    for _, pairs in itertools.groupby(enumerate(values), lambda pair: pair[1] - pair[0]):
        stretch = [name(value) for _, value in pairs]
        names += [f"{stretch[0]} to {stretch[-1]}"] if len(stretch) > 2 else stretch
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _step(values: Sequence[int], period: int) -> int | None:
    """The gap between values that are evenly spread over a period, from 0."""
    return next((gap for gap in range(1, period) if not period % gap and values == list(range(0, period, gap))), None)


def _every(amount: float, unit: str) -> str:
    return f"every {unit if amount == 1 else count(amount, unit)}"


def _time_of_day(minutes: list[int], hours: list[int]) -> str:
    if len(minutes) * len(hours) <= 3:
        return "at " + _listed([hour * 100 + at for hour in hours for at in minutes], _clock)
    during = "" if len(hours) == 24 else f" in hour{'s' * (len(hours) > 1)} {_listed(hours)}"
    if gap := _step(minutes, 60):
        return _every(gap, "minute") + during
    past = _listed(minutes, ":{:02}".format)
    if gap := _step(hours, 24):
        return _every(gap, "hour") + f" at {past}" * (minutes != [0])
    return f"at {past}{during}"


def _clock(hundreds: int) -> str:
    return f"{hundreds // 100:02}:{hundreds % 100:02}"


@functools.lru_cache(1024)
def cron_in_words(cron: str) -> str:
    """A cron expression in words. One that uses the rarer forms is given as it is written."""
    from croniter import croniter

    try:
        fields, nth_weekdays = cast(Any, croniter.expand(cron))
    except ValueError:
        return cron
    plain = all(field == ["*"] or all(isinstance(value, int) for value in field) for field in fields)
    unclear = any(mark in cron.upper().replace("WED", "") for mark in "W?") and not cron.startswith("@")
    if len(fields) != 5 or nth_weekdays or unclear or not plain:
        return cron
    chosen: list[list[int]] = [[] if field == ["*"] else field for field in fields]
    minutes, hours, days, months, weekdays = chosen
    time = _time_of_day(minutes or list(range(60)), hours or list(range(24)))
    week = sorted((day + 6) % 7 for day in weekdays)
    on = [f"day {_listed(days)} of the month"] if days else []
    on += [_listed(week, lambda day: calendar.day_abbr[day])] if week else []
    when = f" on {' or on '.join(on)}" * bool(on)
    when += f" in {_listed(months, lambda month: calendar.month_abbr[month])}" if months else ""
    return f"daily {time}{when}" if not on and time[:3] == "at " and time[3].isdigit() else time + when


def _delta_in_words(delta: Json) -> str:
    if not isinstance(delta, int | float):
        return "every " + " ".join(f"{amount} {unit}" for unit, amount in delta.items())
    units = {"week": 604800, "day": 86400, "hour": 3600, "minute": 60}
    unit, size = next(((unit, size) for unit, size in units.items() if not delta % size), ("second", 1))
    return _every(delta / size, unit)


def asset_name(asset: dict[str, str]) -> str:
    return asset.get("name") or asset.get("alias") or asset["uri"]


def _condition(condition: Json, nested: bool = False) -> str:
    if (parts := condition.get("all", condition.get("any"))) is None:
        return asset_name(condition)
    text = (" and " if "all" in condition else " or ").join(_condition(one, nested or len(parts) > 1) for one in parts)
    return f"({text})" if nested and len(parts) > 1 else text


def schedule_in_words(details: Json) -> str:
    arguments = details["timetable"][2] if details["timetable"] else {}
    if crons := arguments.get("*") or ([arguments["cron"]] if "cron" in arguments else []):
        text = "; ".join(map(cron_in_words, crons))
        if text == "; ".join(crons):
            text = _PRESETS.get(text, f"cron {text}")
        text += f" ({arguments['timezone']})" * (":" in text or " in hour" in text or arguments["timezone"] != "UTC")
    elif "delta" in arguments:
        text = _delta_in_words(arguments["delta"])
    else:
        text = _PRESETS.get(details["schedule"], details["schedule"])
    if details["assets"]:
        text = f"{text}, or " * (details["schedule"] != "None") + f"on updates to {_condition(details['assets'])}"
    return text[:1].upper() + text[1:]
