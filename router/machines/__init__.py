"""The service's side of its machines."""
