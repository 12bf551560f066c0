"""Sampling and estimates, made of short read-only runs of the engine."""
