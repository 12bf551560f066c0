"""What is wrong with a keyspace. Each module judges one subject, from the same evidence."""
