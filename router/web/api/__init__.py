"""The HTTP API. The app serves the `routes` of every module here under `/v1`."""
