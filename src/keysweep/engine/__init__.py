"""The one paced loop, its sources and actions, and the commands built from them."""
