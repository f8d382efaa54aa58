"""The public names and the pytest plugin.

They work in the caller's process, with the caller's torch.
"""
