"""What the GitHub and GitLab channels share."""
