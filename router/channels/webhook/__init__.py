"""Any service's JSON webhook, described in the settings."""
