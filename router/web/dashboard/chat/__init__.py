"""The home page's chat: one conversation for each space, of all its threads that no channel carries."""
