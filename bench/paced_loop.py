"""The loop that people write by hand: SCAN 500, change the page, sleep 5 ms."""

import sys
import time
from typing import cast

import redis


def main(port: int, action: str) -> None:
    client = redis.Redis(port=port)
    cursor = 0
    while True:
        cursor, names = client.scan(cursor, match="session:*", count=500)
        if action == "unlink" and names:
            client.unlink(*names)
        if action == "expire":
            pipeline = client.pipeline(transaction=False)
            for name in names:
                pipeline.expire(name, 86_400, nx=True)
            pipeline.execute()
        if action == "rename":
            pipeline = client.pipeline(transaction=False)
            for name in cast(list[bytes], names):
                pipeline.renamenx(name, b"login:" + name.removeprefix(b"session:"))
            pipeline.execute(raise_on_error=False)  # SCAN may repeat a key that has been renamed
        if cursor == 0:
            return
        time.sleep(0.005)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
