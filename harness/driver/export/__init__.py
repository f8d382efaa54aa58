"""From a failing cell to what leaves this machine: one standalone script, or a zip."""
