import pytest

from tests.cli.command import nightdesk


@pytest.mark.long
def test_the_demo_fixes_a_bug_and_answers_a_follow_up(tmp_path):
    story = nightdesk("demo", cwd=tmp_path, timeout=300, check=True).stdout
    assert "Fixed tally/export.py in commit" in story
    assert "Books carry 5% VAT" in story
    assert story.splitlines()[-1].startswith("That was a scripted model.")
