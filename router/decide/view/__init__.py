"""What the Router is shown beside a batch: the work under way, talk that passed it by, and what Workers can do."""
