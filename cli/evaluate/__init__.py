"""`nightdesk eval`: plays labelled scenes to a model, through the service's own code, and scores what it does."""
