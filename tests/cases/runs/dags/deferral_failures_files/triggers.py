"""Triggers that misbehave."""

import asyncio

from airflow.triggers.base import BaseTrigger, TriggerEvent


class Scripted(BaseTrigger):
    def __init__(self, action):
        super().__init__()
        self.action = action

    def serialize(self):
        return f"{__name__}.Scripted", {"action": self.action}

    async def run(self):
        if self.action == "raises":
            raise ValueError("broken trigger")
        if self.action == "hangs":
            await asyncio.sleep(40)
        if self.action == "fires":
            yield TriggerEvent("fired")
