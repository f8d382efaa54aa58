"""From what a user has (a folder, a script, an issue, a zip) to bundles."""
