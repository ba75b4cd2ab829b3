"""The HTTP app: its guards, the API, webhooks, the machines' socket and the dashboard."""
