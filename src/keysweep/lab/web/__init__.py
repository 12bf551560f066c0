"""`keysweep lab`: a page of lessons, and the throwaway servers behind it."""
