"""``compare_members`` and ``watch``: the members' values, on a batch and while they train."""
