"""The loop that people write by hand to prune sets: SSCAN, pipelined EXISTS, and SREM."""

import sys
from typing import cast

import redis


def main(port: int) -> None:
    client = redis.Redis(port=port)
    for key in client.scan_iter("tag:*", count=500):
        cursor = None
        while cursor != 0:
            cursor, ids = client.sscan(key, cursor or 0, count=500)
            pipeline = client.pipeline(transaction=False)
            for id in cast(list[bytes], ids):
                pipeline.exists(b"job:" + id)
            if dead := [id for id, found in zip(ids, pipeline.execute(), strict=True) if not found]:
                client.srem(key, *dead)


if __name__ == "__main__":
    main(int(sys.argv[1]))
