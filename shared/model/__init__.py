"""Model calls: building a request, sending it, and reading the reply."""
