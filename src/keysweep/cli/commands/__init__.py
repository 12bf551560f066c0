"""The commands that need more than their operation declares. Each file has a `command`."""
