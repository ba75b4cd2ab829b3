"""Proposals: the agent changes its own files only by proposing a commit, which a member approves."""
