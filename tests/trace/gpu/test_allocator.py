"""The caching allocator's rules, against arithmetic."""

import random
from itertools import pairwise

from vmapinfo._trace.gpu.allocator import CachingAllocator

MIB = 2**20


def after(*sizes):
    allocator = CachingAllocator()
    for size in sizes:
        allocator.allocate(size)
    return allocator.most_allocated, allocator.most_reserved


def test_each_size_has_its_segment():
    assert after(1, 513) == (512 + 1024, 2 * MIB)
    assert after(MIB, MIB, MIB) == (3 * MIB, 4 * MIB)
    assert after(2 * MIB, 9 * MIB) == (11 * MIB, 20 * MIB)
    assert after(10 * MIB + 512) == (10 * MIB + 512, 12 * MIB)
    assert after(11 * MIB + 512) == (12 * MIB, 12 * MIB)  # too little is left to split off


def test_free_neighbours_merge_but_segments_do_not():
    allocator = CachingAllocator()
    for block in [allocator.allocate(size * MIB) for size in (6, 6, 6, 30)]:
        allocator.free(block)
    allocator.allocate(20 * MIB)
    assert allocator.most_reserved == 50 * MIB
    allocator.allocate(40 * MIB)
    assert allocator.most_reserved == 90 * MIB


def test_a_full_card_gets_its_free_segments_back():
    allocator = CachingAllocator(room=50 * MIB)
    allocator.free(allocator.allocate(30 * MIB))
    allocator.allocate(40 * MIB)
    assert allocator.most_reserved == 40 * MIB


def test_live_blocks_never_overlap():
    rng, allocator, live = random.Random(0), CachingAllocator(), []
    for _ in range(3000):
        if live and rng.random() < 0.5:
            allocator.free(live.pop(rng.randrange(len(live))))
        else:
            live.append(allocator.allocate(size := int(2 ** rng.uniform(0, 25))))
            assert live[-1].size >= size
        spans = sorted((block.address, block.address + block.size) for block in live)
        assert all(end <= start for (_, end), (start, _) in pairwise(spans))
