"""From axes to cells. Pure functions: nothing here starts a process."""
