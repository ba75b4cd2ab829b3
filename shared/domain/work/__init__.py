"""Sessions, and the jobs, messages, approvals and budgets that go with them."""
