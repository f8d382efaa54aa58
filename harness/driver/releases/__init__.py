"""Questions across releases: where a verdict changes, whether a fix is real, what an upgrade
changes.
"""
