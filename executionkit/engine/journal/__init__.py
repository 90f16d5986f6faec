"""The journal: what finished is stored, and is replayed when the program runs again."""
