"""Turns frozen results into text, HTML, pictures and data files. It imports no torch.

``rows`` builds a tree from a report, ``fold`` decides what of it fits, and ``table`` adds columns,
totals and notes. ``text``, ``markdown`` and ``html`` draw that table, and ``dot`` reads its rows.
"""
