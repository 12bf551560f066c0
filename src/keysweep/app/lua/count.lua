-- ARGV: the step; the TTL, if there is one; 'at', if that is a deadline instead.
return count(KEYS[1], ARGV[1], ARGV[3] and 'PEXPIREAT' or 'PEXPIRE', ARGV[2])
