"""What the dashboard's tests do with a page."""

from axe_playwright_python.sync_playwright import Axe

SCREENS = {"desktop": {"width": 1280, "height": 800}, "phone": {"width": 360, "height": 700}}
HOSTILE = "<img src=x onerror=alert(1)></textarea></pre></title><script>alert(2)</script>\"'{{7*7}}"


def link(person):
    return person.url + person.http.post("/v1/links").raise_for_status().json()["path"]


def write(page, label, text):
    page.get_by_label(label, exact=True).and_(page.locator("textarea")).fill(text)
    page.keyboard.press("Enter")


def is_usable(page):
    """Checks the page wide and light, then narrow and dark: no serious finding, and nothing sticks out."""
    own = page.viewport_size
    for (screen, size), scheme in zip(SCREENS.items(), ("light", "dark"), strict=True):
        page.set_viewport_size(size)
        page.emulate_media(color_scheme=scheme)
        found = Axe().run(page).response["violations"]
        serious = [each for each in found if each["impact"] in ("serious", "critical")]
        assert not [(screen, each["id"], [node["html"] for node in each["nodes"]]) for each in serious]
        assert page.locator("html").evaluate("root => root.scrollWidth") == size["width"]
        assert page.locator("header nav").evaluate_all("all => all.every(nav => nav.scrollWidth <= nav.clientWidth)")
    page.set_viewport_size(own)
    page.emulate_media(color_scheme="light")
