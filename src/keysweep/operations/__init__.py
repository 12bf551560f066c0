"""The library's calls. Each picks a scope and actions, and hands them to the one loop."""
