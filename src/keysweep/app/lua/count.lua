-- ARGV: the increment; the TTL, if there is one; 'at', if that is an expiry time instead.
return count(KEYS[1], ARGV[1], ARGV[3] and 'PEXPIREAT' or 'PEXPIRE', ARGV[2])
