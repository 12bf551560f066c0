"""How large a batch may be, and when to send it. Pure functions of measurements; no clock."""
