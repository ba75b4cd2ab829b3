"""The search of triggers reads a bounded stretch, and links to the next."""

from urllib.parse import parse_qsl

from nightdesk.router.web.dashboard.pages import triggers
from nightdesk.router.web.dashboard.visit import Visit


def test_each_page_searches_one_stretch_and_together_they_miss_nothing(world, monkeypatch):
    monkeypatch.setattr(triggers, "SEARCHED", 3)
    for number in range(1, 10):
        world.someone_speaks("a", addressed=False, text="a needle" if number in (1, 3, 7) else "hay")
    link, pages = "?q=needle", []
    while link:
        page = world.write(triggers.load_all, Visit(None, None, dict(parse_qsl(link[1:]))))
        link = page["further"]
        pages.append([trigger.id for trigger in page["triggers"]])
    assert pages == [[7], [], [3, 1]]
