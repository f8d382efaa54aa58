"""Running jobs in workers on one machine, which is what every host does in the end."""
