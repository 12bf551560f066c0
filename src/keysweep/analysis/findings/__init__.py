"""What is wrong with a keyspace. Each module checks one subject in the same statistics."""
