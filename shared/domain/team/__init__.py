"""What the team has written, granted or asked the agent to remember."""
