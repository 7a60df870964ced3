import random

from kvrelay.text.stops import StopStrings


def test_no_part_of_a_stop_string_is_sent():
    stops = StopStrings(["</end>"])
    assert [stops.feed(piece) for piece in ["a<", "/en", "d>b"]] == ["a", "", ""]
    assert (stops.matched, stops.release()) == ("</end>", "")


def test_a_near_miss_is_sent_whole_as_soon_as_it_misses():
    stops = StopStrings(["</end>"])
    assert [stops.feed(piece) for piece in ["</en", "x<", "/e"]] == ["", "</enx", ""]
    assert (stops.matched, stops.release()) == (None, "</e")


def test_the_stop_string_that_starts_first_wins():
    stops = StopStrings(["b", "abc"])
    assert (stops.feed("xabc"), stops.matched) == ("x", "abc")


def test_overlapping_stop_strings_agree_with_a_search_of_the_whole_text():
    rng = random.Random(0)

    def word(shortest, longest):
        return "".join(rng.choices("abc", k=rng.randint(shortest, longest)))

    for _ in range(2000):
        strings = [word(2, 6) for _ in range(rng.randint(1, 3))]
        stops, text, sent = StopStrings(strings), "", ""
        while stops.matched is None and len(text) < 30:
            piece = word(0, 3)
            text += piece
            sent += stops.feed(piece)
            starts = [text.index(string) for string in strings if string in text]
            assert bool(starts) == (stops.matched is not None)
            if not starts:
                starts = [
                    start
                    for start in range(len(text) + 1)
                    if any(string.startswith(text[start:]) for string in strings)
                ]
            assert sent == text[: min(starts)]
