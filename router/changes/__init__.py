"""What a session has changed: its latest diff, reading a patch in pages, and applying one to a folder."""
