"""The business rules, as functions of a transaction."""
