"""How far a service goes: with more workers, and with a company's sessions."""
