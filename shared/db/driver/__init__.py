"""The way to the database that goes around the ORM: compiled statements, sent many at a time."""
