"""Testing a connection."""

import numpy
import pytest

from tinyflow import BaseHook


def hook_that_returns(result):
    class Probed(BaseHook):
        def probe(self):
            return result

    return Probed()


@pytest.mark.parametrize("result", [None, True, [], (1,), (True, "fine")])
def test_a_probe_that_passes(home, result):
    assert hook_that_returns(result).test_connection() == (True, "The connection works.")


@pytest.mark.parametrize("result", [False, 0, numpy.False_, (False, "")])
def test_a_probe_that_returns_false(home, result):
    works, message = hook_that_returns(result).test_connection()
    assert not works
    assert "Probed.probe() returned" in message


def test_a_probe_may_give_its_reason_and_be_a_coroutine(home):
    async def probe():
        return False, "No route."

    assert hook_that_returns(probe()).test_connection() == (False, "No route.")


def test_the_command_reports_a_probe_that_returns_false(home):
    home.write(
        "plugins/down.py",
        """
        from tinyflow import BaseHook, hookimpl

        class DownHook(BaseHook):
            conn_type = "down"

            def __init__(self, conn_id):
                super().__init__()

            def probe(self):
                return False

        @hookimpl
        def tinyflow_hooks():
            return [DownHook]
        """,
    )
    home.env["TINYFLOW_CONN_DOWN"] = "down://"
    assert "DownHook.probe() returned False" in home.cli("connections", "test", "down", status=1).stderr
