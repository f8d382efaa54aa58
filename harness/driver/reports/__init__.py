"""From stored results to pages. Nothing here runs a bundle."""
