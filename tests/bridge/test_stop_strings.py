"""The watcher that ends a response at a stop string, as its actions arrive."""

from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.bridge.vocabularies import ids_of, load, policy

START = 1
"""A control token, which spells nothing."""
ALPHABET = "abé🦜"


def action(spelled):
    return load("bpe").segmenter.spellings.index(spelled) if spelled else START


@st.composite
def responses(draw):
    """What each action spells: "ab" as one token or two, and other characters byte by byte."""
    spelled = []
    for part in draw(st.lists(st.sampled_from([*ALPHABET, "ab"]), max_size=20)):
        for piece in [b"ab"] if part == "ab" else [bytes([byte]) for byte in part.encode()]:
            spelled += [b""] * draw(st.sampled_from([0, 0, 1, 20])) + [piece]
    return spelled


@settings(max_examples=200)
@given(
    responses(),
    st.lists(st.text(ALPHABET, min_size=1, max_size=3), min_size=1, max_size=3),
    st.integers(1, 3),
)
@example([b"ab", *[b""] * 20, b"\xc3", b"", b"\xa9", b"a"], ["bé"], 1)
@example([b"b", b"ab", b"a"], ["ba"], 1)
def test_the_watcher_fires_when_the_whole_text_first_holds_a_stop_string(spelled, stops, at_once):
    watcher = policy("bpe", stop=stops).stop_watcher()
    for start in range(0, len(spelled), at_once):
        text = b"".join(spelled[: start + at_once])
        expected = any(stop.encode() in text for stop in stops)
        assert watcher([action(each) for each in spelled[start : start + at_once]]) == expected
        if expected:
            break


def test_each_response_has_a_watcher_of_its_own():
    codec, (a, b) = policy("bytes", stop=["ab"]), ids_of("bytes", "ab")
    first, second = codec.stop_watcher(), codec.stop_watcher()
    assert [first([a]), second([b]), first([b])] == [False, False, True]


def test_watching_a_long_response_takes_linear_work(monkeypatch):
    codec, actions = policy("bytes", stop=["END", "Q:"]), ids_of("bytes", "x" * 31_997 + "END")
    segmenter, spelled, searched = codec.vocabulary.segmenter, [], []
    spell, find = segmenter.spell, codec._find_stop
    monkeypatch.setattr(segmenter, "spell", lambda ids: spelled.append(len(ids)) or spell(ids))
    monkeypatch.setattr(codec, "_find_stop", lambda text: searched.append(len(text)) or find(text))
    watcher = codec.stop_watcher()
    assert [n for n, each in enumerate(actions, 1) if watcher([each])] == [32_000]
    assert sum(spelled) == 32_000
    assert 32_000 <= sum(searched) <= 32_000 * (1 + len("END"))
