"""Transactions, tables and migrations."""
