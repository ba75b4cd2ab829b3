"""Small utilities that need nothing else of Nightdesk."""
