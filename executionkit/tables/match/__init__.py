"""Joining two tables, or finding the duplicates in one, by asking a model about near rows."""
