"""Recovery and housekeeping, which need no model."""
