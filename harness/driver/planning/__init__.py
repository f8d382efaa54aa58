"""From a command line to the cells that it means."""
