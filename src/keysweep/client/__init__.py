"""Everything that talks to a server: targets, connections, topology and metrics."""
