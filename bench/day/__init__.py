"""The team day: one workload on real services and a scripted model."""
