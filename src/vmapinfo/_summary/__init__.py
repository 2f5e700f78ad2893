"""Frozen results, their JSON, and every format that they are shown in. It imports no torch."""
