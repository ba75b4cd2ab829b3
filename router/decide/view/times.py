"""Times as people say them. Light models are poor at subtracting dates."""

from datetime import datetime
from zoneinfo import ZoneInfo


def at(moment: float, now: float, zone: str) -> str:
    """Return the time of day, with the date unless that is today's."""
    then, today = (datetime.fromtimestamp(each, ZoneInfo(zone)) for each in (moment, now))
    return f"{then:%H:%M}" if then.date() == today.date() else f"{then:%a %Y-%m-%d %H:%M}"


def span(seconds: float) -> str:
    minutes = int(max(0, seconds) // 60)
    if minutes < 120:
        return f"{minutes} min" if minutes else "under 1 min"
    return f"{minutes // 60} hours" if minutes < 48 * 60 else f"{minutes // (24 * 60)} days"
