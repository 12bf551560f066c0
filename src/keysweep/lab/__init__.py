"""Throwaway servers and experiments on them. Nothing here takes a user's target."""
