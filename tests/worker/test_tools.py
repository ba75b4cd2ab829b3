import inspect

import pytest

from nightdesk.router.decide import tools as router
from nightdesk.router.decide.idle import acts as idle
from nightdesk.worker.tools import catalog as worker


@pytest.mark.parametrize("toolbox", [worker.TOOLS, router.TOOLS, idle.TOOLS], ids=["worker", "router", "idle"])
def test_every_tool_carries_itself_out_and_has_a_description_of_its_own(toolbox):
    """A class with no docstring inherits one, which models would be shown."""
    for name, tool in toolbox.classes.items():
        assert not inspect.isabstract(tool), name
        assert next(each for each in tool.__mro__ if each.__doc__).__name__ == tool.__name__, name
