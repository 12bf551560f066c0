"""How much work a step may do, and when. Measurements in, decisions out; no clock."""
