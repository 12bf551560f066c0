"""The versioned files that keysweep keeps on disk."""
