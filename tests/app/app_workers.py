"""Application processes that start their work at the same moment."""

import multiprocessing
from itertools import count

import redis

from keysweep.app import Cache, Index, Store, Template

HITS = Template("hits:{who}", ttl=600)
PRODUCTS = Cache("cache", "product:{id:int}", ttl=600)
ORDERS = Index("shop:orders")
ORDER = Template("shop:order:{id:int}", ttl=600, index=ORDERS)

_FORKS = multiprocessing.get_context("forkserver")


def _work(job, url, is_cluster, barrier, results):
    kind = redis.RedisCluster if is_cluster else redis.Redis
    store = Store(kind.from_url(url, socket_timeout=100))
    results.put(job(store, barrier))


def start_workers(stack, place, job, processes=3):
    """The processes, and a call that waits for their results."""
    barrier, results = _FORKS.Barrier(processes), _FORKS.Queue()
    arguments = (job, place.url, place.is_cluster, barrier, results)
    workers = [_FORKS.Process(target=_work, args=arguments) for _ in range(processes)]
    for worker in workers:
        worker.start()
        stack.callback(worker.join)
        stack.callback(worker.kill)
    stack.callback(lambda: arguments)  # the barrier must last until every process has it
    return workers, lambda: [results.get(timeout=100) for _ in workers]


def count_and_cache(store, barrier):
    barrier.wait()
    first = store.lookup(PRODUCTS, id=1).key
    barrier.wait()
    counts = [store.increment(HITS, who="all") for _ in range(100)]
    return first, counts, [store.bump(PRODUCTS) for _ in range(20)]


def write_orders_until_killed(store, barrier):
    barrier.wait()
    for n in count():
        store.set(ORDER, "x", id=n % 200)
        store.increment(HITS, who="writers")
