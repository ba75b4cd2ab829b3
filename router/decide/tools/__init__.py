"""The Router's tools."""
