import json

from kvrelay_router.entrypoints.http.serialization import JsonArray, LongArray, encode


def array_of(items):
    array = JsonArray()
    for item in items:
        array.append(item)
    return array.encoded()


def test_long_arrays_read_back_whole_wherever_they_are_nested():
    long, short = [[-0.5, number, "\1\0"] for number in range(30_000)], [1, None]
    assert isinstance(array_of(long), LongArray)
    nested = array_of([array_of(long), array_of(short), array_of([])])
    content = {"\1": array_of(long), "short": array_of(short), "nested": nested}
    assert json.loads(encode(content)) == {"\1": long, "short": short, "nested": [long, short, []]}
