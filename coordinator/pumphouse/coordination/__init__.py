"""What lives in Redis: connections, keys, Lua scripts, groups, presence, the outbox and jobs."""
