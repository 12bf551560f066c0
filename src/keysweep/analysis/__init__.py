"""What is in a keyspace, what it costs, and what is wrong with it."""
