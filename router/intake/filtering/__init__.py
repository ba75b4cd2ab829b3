"""The rules that drop noise before any model reads it."""
