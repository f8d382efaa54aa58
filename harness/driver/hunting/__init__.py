"""From suspect programs to distinct causes: reducing each failure, and grouping it with its
duplicates.
"""
