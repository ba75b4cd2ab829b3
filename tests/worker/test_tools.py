import inspect

import pytest

from nightdesk.router.decide.idle import acts as idle
from nightdesk.router.decide.tools import catalog as router
from nightdesk.worker.tools import catalog as worker


@pytest.mark.parametrize("toolbox", [worker.TOOLS, router.TOOLS, idle.TOOLS], ids=["worker", "router", "idle"])
def test_every_tool_carries_itself_out_and_has_a_description_of_its_own(toolbox):
    """A class with no docstring inherits one, which models would be shown."""
    for name, tool in toolbox.classes.items():
        assert not inspect.isabstract(tool), name
        assert next(each for each in tool.__mro__ if each.__doc__).__name__ == tool.__name__, name


@pytest.mark.parametrize(
    ("toolbox", "names"),
    [
        (
            worker.TOOLS,
            "bash start stop output read write edit report finish hand_back share schedule unschedule checkout "
            "open_pull_request ci_log mcp_tools mcp_call skill fetch propose recall remember forget fork",
        ),
        (router.TOOLS, "dispatch reply steer stop ignore share attach schedule unschedule recall remember forget"),
        (idle.TOOLS, "think remember work say"),
    ],
    ids=["worker", "router", "idle"],
)
def test_tools_keep_their_names_and_order_and_new_ones_come_last(toolbox, names):
    assert list(toolbox.classes)[: len(names.split())] == names.split()
