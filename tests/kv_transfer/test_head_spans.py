import itertools

import pytest

from kvrelay.distributed.sharding import Shard
from kvrelay.kv_transfer.rank_pool import head_spans
from kvrelay.v1.worker_pb2 import PoolShard

SIZES = {8: [1, 2, 4, 8, 16], 6: [1, 2, 3, 6, 12]}


def holders_of(kv_heads, ranks):
    held = [Shard(rank, ranks).kv_heads(kv_heads) for rank in range(ranks)]
    return held, [PoolShard(first_head=heads.start, heads=len(heads)) for heads in held]


@pytest.mark.parametrize("kv_heads", SIZES)
def test_every_rank_reads_exactly_its_own_heads(kv_heads):
    for theirs, ours in itertools.product(SIZES[kv_heads], repeat=2):
        held, holders = holders_of(kv_heads, theirs)
        for rank, wanted in enumerate(holders_of(kv_heads, ours)[0]):
            got = {}
            for span in head_spans(wanted, holders, rank):
                for n in range(span.heads):
                    got[span.local + n] = held[span.rank][span.remote + n]
            assert got == dict(enumerate(wanted))


def test_replicas_share_the_load():
    held, holders = holders_of(2, 4)
    sources = [head_spans(wanted, holders, rank)[0].rank for rank, wanted in enumerate(held)]
    assert sources == [0, 1, 2, 3]
