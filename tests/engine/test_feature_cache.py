from kvrelay.engine.features import FeatureCache


def test_an_item_that_cannot_fit_pushes_out_no_other():
    cache = FeatureCache(8)
    cache.put((b"root", b"picture"), memoryview(b"rows"))
    cache.put((b"root", b"film"), memoryview(bytes(9)))
    assert (cache.get((b"root", b"picture")), cache.get((b"root", b"film"))) == (b"rows", None)
