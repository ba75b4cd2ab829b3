"""Who is calling, and the secrets that only routers hold."""
