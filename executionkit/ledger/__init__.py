"""Budgets that outlive a process, and the history of what was spent under them.

The rules are in `_transaction`, and are the same for every store. A store only keeps records, and
lets one process at a time change them.
"""
