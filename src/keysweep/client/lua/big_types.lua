-- The types that can be read and written in pieces, with the command that gives their length.
local LENGTH = {string = 'STRLEN', hash = 'HLEN', set = 'SCARD', zset = 'ZCARD', list = 'LLEN'}
