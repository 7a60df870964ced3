import struct
from hashlib import blake2b

from kvrelay.cache.names import content_name, extend_names, root_name

ROOT = root_name("model", "")


def names_of(tokens, root=ROOT):
    names = []
    extend_names(names, root, tokens, 4)
    return names


def test_only_full_pages_have_names():
    assert [len(names_of([7] * count)) for count in (0, 3, 4, 7, 8)] == [0, 0, 1, 1, 2]


def test_a_name_covers_every_token_before_it():
    one, other = names_of([1, 2, 3, 4, 5, 6, 7, 8]), names_of([9, 2, 3, 4, 5, 6, 7, 8])
    assert len({*one, *other}) == 4
    assert names_of([1, 2, 3, 4, 0, 0, 0, 0])[0] == one[0]


def test_a_name_is_the_hash_of_its_parent_and_its_tokens():
    tokens, expected = list(range(70_000, 70_014)), [ROOT]
    for start in (0, 4, 8):
        content = expected[-1] + struct.pack("4I", *tokens[start : start + 4])
        expected.append(blake2b(content, digest_size=16).digest())
    assert names_of(tokens) == expected[1:]


def test_naming_a_growing_sequence_equals_naming_it_whole():
    tokens, names = [], []
    for token in range(30):
        tokens.append(token)
        extend_names(names, ROOT, tokens, 4)
    assert names == names_of(tokens)


def test_models_and_salts_share_no_name():
    roots = [root_name(*pair) for pair in (("ab", ""), ("a", "b"), ("", "ab"), ("ab", "x"))]
    assert len({names_of([1, 2, 3, 4], root)[0] for root in roots}) == 4
    assert len({content_name(root, [1]) for root in roots}) == 4
