"""The options of a request, each declared once.

An option knows its flag, its help, how to read and check a value, and how plans and records store
one. In a message it is spelt as its reader would write it: `f"{opt.RATE} is too high"`.
"""
