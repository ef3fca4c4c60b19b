"""Counts with redis-py, retries off, through the proxy or by asking Sentinel."""

import os
import sys
import time

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

mode, host = sys.argv[1], os.environ["LOOPBACK"]
options = {"retry": Retry(NoBackoff(), 0), "socket_timeout": 20, "db": 1}
if mode == "sentinel":
    sentinels = [(host, int(port)) for port in os.environ["SENTINEL_PORTS"].split()]
    client = redis.Sentinel(sentinels).master_for("mymaster", **options)
else:
    client = redis.Redis(host, int(os.environ["PROXY_PORT"]), protocol=int(mode), **options)

count, unanswered = 0, 0
for _ in range(100_000):
    try:
        [reply] = client.pipeline().incr(mode).execute()
        print("ok" if 0 <= reply - count - 1 <= unanswered else f"wrong: {reply} after {count}", flush=True)
        count, unanswered = reply, 0
    except redis.RedisError as error:
        print(f"error: {type(error).__name__}", flush=True)
        unanswered += 1
    time.sleep(0.005)
