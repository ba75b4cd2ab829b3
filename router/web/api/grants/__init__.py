"""Routes for what is let in or handed out: people, secrets, machines and hosts. And the log of who did so."""
