"""The Worker's tools."""
