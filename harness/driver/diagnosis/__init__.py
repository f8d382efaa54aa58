"""From "it differs" to the stage, the setting and the operation.

Every claim comes from a cell that was run.
"""
