"""Asking a model about only the hard rows of a table. It needs the `learn` extra."""
