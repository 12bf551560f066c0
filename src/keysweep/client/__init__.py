"""Everything that speaks to a server: targets, connections, topology and metrics."""
