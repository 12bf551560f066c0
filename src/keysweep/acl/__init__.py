"""Who can run KEYS, FLUSHDB and FLUSHALL, and the ACL changes that stop them."""
