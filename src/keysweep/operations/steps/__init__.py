"""The steps that several operations share. change.py is the course of any that changes keys."""
