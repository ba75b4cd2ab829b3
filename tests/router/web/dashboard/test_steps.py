"""Steps become pieces of text, whatever a tool's result holds."""

import json

from nightdesk.router.web.dashboard.pages.steps import pieces
from nightdesk.shared.base.text import clip
from nightdesk.shared.db.schema import Step


def test_a_file_that_only_looks_like_a_result_does_not_break_its_session_page():
    content = json.dumps({"kind": "job", "job": "j1", "state": "exited", "exit_code": 0, "output": 42})
    (piece,) = pieces(Step(type="result", source="read", content=content))
    assert "42" in clip(piece.text, 1000)
