"""Alertmanager's and Grafana's alerts."""
