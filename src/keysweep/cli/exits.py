"""What each exit code means."""

EXIT_CODES = {"complete": 0, "failed": 1, "refused": 2, "incomplete": 3}
VIOLATIONS = 4  # found by `check` or `guard`
