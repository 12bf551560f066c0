"""What commands take their names from, and how each is previewed."""
