"""The command line and all that it does. Nothing here imports torch."""
