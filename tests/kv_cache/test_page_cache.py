from kvrelay.kv_cache.page_cache import PageCache, PageCounts


def store(cache, *hashes):
    matched = cache.match(hashes)
    pages = cache.reserve(matched, len(hashes) - len(matched))
    cache.release(pages, hashes)
    return pages


def test_eviction_takes_the_least_recent_leaf():
    cache = PageCache(4)
    store(cache, b"a", b"a1")
    store(cache, b"b", b"b1")
    store(cache, b"a", b"a1")
    cache.allocate()
    assert len(cache.match([b"a", b"a1"])) == 2
    assert len(cache.match([b"b", b"b1"])) == 1


def test_a_reservation_is_whole_or_nothing():
    cache = PageCache(4)
    matched = store(cache, b"a", b"a1")
    assert cache.reserve(matched, fresh=3) is None
    assert cache.reserve(matched, fresh=2, spare=1) is None
    assert cache.counts() == PageCounts(4, free=2, cached=2, in_use=0, quarantined=0)
    assert len(set(cache.reserve(matched, fresh=2))) == 4


def test_a_shared_page_is_in_use_until_its_last_holder_leaves():
    cache = PageCache(2)
    pages = store(cache, b"a")
    cache.reserve(pages, 0)
    cache.reserve(pages, 0)
    cache.release(pages, [b"a"])
    cache.evict_all()
    assert cache.counts().in_use == 1
    cache.release(pages, [b"a"])
    assert cache.match([b"a"]) == pages


def test_a_duplicate_page_is_published_if_the_original_was_evicted():
    cache = PageCache(3)
    store(cache, b"a")
    duplicate = cache.allocate()
    cache.publish(duplicate, b"a")
    cache.evict_all()
    cache.release([duplicate], [b"a"])
    assert cache.match([b"a"]) == [duplicate]


def test_a_page_that_may_still_be_written_is_not_reused():
    cache = PageCache(2)
    pages = cache.reserve([], 2)
    cache.begin_write(pages[1:])
    cache.release(pages, [])
    assert cache.counts() == PageCounts(2, free=1, cached=0, in_use=0, quarantined=1)
    assert cache.reserve([], 2) is None
    cache.end_write(pages[1:])
    assert cache.counts().free == 2
