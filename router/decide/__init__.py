"""The Router's turn: a light model decides what each trigger needs."""
