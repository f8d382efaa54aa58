"""Where cells run: this machine, the releases on offer, and one interpreter for each."""
