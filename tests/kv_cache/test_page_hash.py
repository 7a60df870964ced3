import struct
from hashlib import blake2b

from kvrelay.kv_cache.page_hash import content_hash, extend_hashes, root_hash

ROOT = root_hash("model", "")


def hashes_of(tokens, root=ROOT):
    hashes = []
    extend_hashes(hashes, root, tokens, 4)
    return hashes


def test_only_full_pages_have_hashes():
    assert [len(hashes_of([7] * count)) for count in (0, 3, 4, 7, 8)] == [0, 0, 1, 1, 2]


def test_a_hash_covers_every_token_before_it():
    one, other = hashes_of([1, 2, 3, 4, 5, 6, 7, 8]), hashes_of([9, 2, 3, 4, 5, 6, 7, 8])
    assert len({*one, *other}) == 4
    assert hashes_of([1, 2, 3, 4, 0, 0, 0, 0])[0] == one[0]


def test_a_hash_is_that_of_its_parent_and_its_tokens():
    tokens, expected = list(range(70_000, 70_014)), [ROOT]
    for start in (0, 4, 8):
        content = expected[-1] + struct.pack("4I", *tokens[start : start + 4])
        expected.append(blake2b(content, digest_size=16).digest())
    assert hashes_of(tokens) == expected[1:]


def test_hashing_a_growing_sequence_equals_hashing_it_whole():
    tokens, hashes = [], []
    for token in range(30):
        tokens.append(token)
        extend_hashes(hashes, ROOT, tokens, 4)
    assert hashes == hashes_of(tokens)


def test_models_and_salts_share_no_hash():
    roots = [root_hash(*pair) for pair in (("ab", ""), ("a", "b"), ("", "ab"), ("ab", "x"))]
    assert len({hashes_of([1, 2, 3, 4], root)[0] for root in roots}) == 4
    assert len({content_hash(root, [1], None) for root in roots}) == 4
