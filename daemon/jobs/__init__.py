"""Running jobs: commands, file operations and a project's setup."""
