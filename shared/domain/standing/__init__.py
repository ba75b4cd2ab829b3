"""How a session, a trigger or a message stands, in words for people. Pages, the API and the terminal all say these."""
