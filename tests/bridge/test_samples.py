import io
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from actors.bridge import ContextOverflow, Row
from actors.bridge.reference import _CHARACTER
from actors.errors import RunError
from orchestrator.check.side_by_side import show
from tests.bridge.vocabularies import critic, ids_of, load, policy, reference, scorer, seen, text_of

ROW = Row("Say ")
EOS = 2


def byte_ids(raw):
    return [load("bytes").segmenter.spellings.index(bytes([byte])) for byte in raw]


def sampled(actions, name="bytes", **settings):
    return policy(name, **settings).transcript(ROW, ids_of(name, ROW.prompt), actions)


def test_a_word_piece_critic_cannot_tell_two_words_apart_before_they_differ():
    happy, helpful = (
        seen(critic("wordpiece").encode(sampled(ids_of("bytes", word))))
        for word in ("unhappy", "unhelpful")
    )
    assert happy[:4] == helpful[:4]
    assert happy[4] != helpful[4]


def test_a_critic_marks_word_starts_only_where_the_text_has_them():
    transcript = sampled(ids_of("gpt2", " unhappiness reigns"), "gpt2")
    for name, expected in (("bert", "say unhappiness reigns"), ("t5", "Say unhappiness reigns")):
        ids = critic(name).encode(transcript).ids
        assert (
            load(name).tokenizer.decode(ids, skip_special_tokens=True).split() == expected.split()
        )


def test_lengths_are_not_inferred_from_the_end_of_text_id():
    codec = policy("bytes")
    short, long = (codec.transcript(ROW, [1, 5, 2, 6], ids) for ids in ([7, 2], [8, 9, 2]))
    assert codec.encode(short).ids.tolist() == [1, 5, 2, 6, 7, 2]
    assert [codec.encode(t).reads.tolist() for t in (short, long)] == [[3, 4], [3, 4, 5]]
    assert short.finish == long.finish == "eos"


def test_an_unusual_split_is_kept_and_noticed():
    codec, split = policy("bpe"), ids_of("bpe", "a") + ids_of("bpe", "b")
    transcript = sampled(split, "bpe")
    assert codec.encode(transcript).ids[-2:].tolist() == split
    assert not codec.round_trips(transcript)
    assert codec.round_trips(sampled([*ids_of("bpe", "ab"), EOS], "bpe"))


@pytest.mark.parametrize(("raw", "invalid"), [("🦜".encode()[:2], 2), (b"", 0)])
def test_every_foreign_role_copes_with_half_an_emoji_and_with_nothing(raw, invalid):
    transcript = sampled([*byte_ids(raw), EOS])
    assert transcript.response == raw
    assert len(critic("pieces").encode(transcript).reads) == len(raw) + 1
    assert scorer("wordpiece").encode(transcript).counts["invalid_bytes"] == invalid
    tokens, _ = reference("pieces", "bytes").encode(transcript)
    assert text_of("pieces", tokens.ids[tokens.reads + 1]) == "\ufffd" * bool(raw) + "</s>"


def test_a_truncated_response_gets_no_end_of_text():
    transcript = sampled(ids_of("bytes", "abc"))
    assert transcript.finish == "length"
    assert text_of("bytes", policy("bytes").encode(transcript).ids) == "Say abc"
    assert text_of("bpe", reference("bpe", "bytes").encode(transcript)[0].ids) == "Say abc"


def test_a_stop_string_ends_the_text_and_leaves_the_ids():
    codec, actions = policy("gpt2", stop=["Q:", "ell"]), ids_of("gpt2", "Oh hello")
    stops = codec.stop_watcher()
    assert [stops([action]) for action in actions] == [False, True]
    transcript = codec.transcript(ROW, [0], actions)
    assert (transcript.text, transcript.tail, transcript.finish) == ("Oh h", b"ello", "stop")
    assert transcript.action_ids.tolist() == actions
    assert text_of("bytes", scorer("bytes").encode(transcript).ids) == "Say Oh h"


def test_every_way_to_end_becomes_a_stop_id_or_a_stop_string():
    assert policy("smollm").stop_ids == ids_of("smollm", "<|im_end|>")
    assert policy("bytes", terminator="<s>").stop_ids == [1, EOS]
    assert policy("bytes", stop=["<s>"]).stop_ids == [1, EOS]
    assert policy("bytes", template="{{ messages[-1].content }}<s>").stop_ids == [1, EOS]
    assert policy("bytes", terminator="END").stop_strings == ["END"]
    assert policy("bytes", ignore_eos=True).stop_ids == []
    assert sampled([9, EOS], ignore_eos=True).finish == "length"


def test_the_policy_refuses_ids_that_are_not_its_own():
    with pytest.raises(RunError, match="another tokenizer"):
        policy("bpe").encode(sampled([9]))
    with pytest.raises(RunError, match="spare rows"):
        sampled([259])


def test_an_empty_prompt_still_gives_a_position_to_predict_from():
    assert policy("gpt2").encode_prompt("", 8).ids.tolist() == [50256]


def test_a_response_too_long_for_a_role_overflows():
    transcript = sampled(ids_of("gpt2", " extraordinarily uncharacteristic developments"), "gpt2")
    for codec in (critic("bytes", context=24), reference("bytes", "gpt2", context=24)):
        with pytest.raises(ContextOverflow, match="the limit is 24"):
            codec.encode(transcript)


def test_b5_each_span_lands_on_its_last_action():
    # The reference reads "ab", "c", "</s>". The policy wrote "a", "b", "<s>", "c", "</s>".
    transcript = sampled([*byte_ids(b"ab"), 1, *byte_ids(b"c"), EOS])
    spans = pickle.loads(pickle.dumps(reference("bpe", "bytes").encode(transcript)[1]))
    ratios = spans.log_ratios(-np.array([1, 2, 4, 8, 16.0]), -np.array([0.5, 0.25, 0.125]))
    assert ratios.tolist() == [0, -2.5, 1, -7.75, -15.875]


@pytest.mark.parametrize("ending", [[EOS], []])
@pytest.mark.parametrize("place", range(4))
def test_a_control_token_costs_a_nat_wherever_it_stands_however_unlikely(place, ending):
    def ratios(actions):
        tokens, spans = reference("bpe", "bytes").encode(sampled(actions))
        own = np.where(np.array(actions) == 1, -30.0, -2.0)
        return spans.log_ratios(own, -np.ones(len(tokens.reads))).tolist()

    plain = [*byte_ids(b"abc"), *ending]
    expected = ratios(plain)
    expected[place:place] = [1, 1]
    assert ratios([*plain[:place], 1, 1, *plain[place:]]) == expected


@pytest.mark.parametrize(("terminator", "expected"), [(None, -30 + 2), ("", 1)])
def test_an_end_token_is_unseen_only_by_a_reference_without_a_terminator(terminator, expected):
    tokens, spans = reference("bpe", "bytes", terminator=terminator).encode(sampled([EOS]))
    ratios = spans.log_ratios(np.array([-30.0]), np.full(len(tokens.reads), -2.0))
    assert ratios.tolist() == [expected]


@pytest.mark.parametrize("chance", [0.001, 0.1, 0.5, 0.99])
def test_no_chance_of_a_control_token_makes_the_expected_kl_negative(chance):
    # Both models are sure of the text "a". The policy may put a control token before it.
    def kl(actions, probabilities):
        _, spans = reference("bpe", "bytes").encode(sampled(actions))
        return spans.log_ratios(np.log(probabilities), np.zeros(1)).sum()

    a = byte_ids(b"a")
    assert chance * kl([1, *a], [chance, 1]) + (1 - chance) * kl(a, [1 - chance]) > 0


def test_b5_spans_stay_small_after_normalised_and_invalid_bytes():
    raw = "e\u0301 cat".encode() + b"\xff dog" + "🦜".encode()
    tokens, spans = reference("pythia", "bytes").encode(sampled(byte_ids(raw)))
    assert text_of("pythia", tokens.ids[tokens.reads + 1]) == "\u00e9 cat\ufffd dog🦜"
    assert spans.reads.tolist()[:4] == [2, 6, 7, 11]
    assert len(set(spans.reads[4:])) == len(ids_of("pythia", "🦜")) > 1


def test_b5_a_shared_vocabulary_gives_plain_differences():
    _, spans = reference("bytes", "bytes").encode(sampled([9, 0, EOS]))
    assert spans.log_ratios(np.array([-1, -2, -3.0]), np.array([-3, -2, -1.0])).tolist() == [
        2,
        0,
        -2,
    ]


@given(
    st.lists(st.sampled_from(b"a\n\x80\x90\xa0\xc0\xc2\xe0\xe1\xed\xf0\xf1\xf4\xff"), min_size=40)
)
def test_bytes_are_grouped_into_characters_as_python_decodes_them(raw):
    groups = [group.decode(errors="replace") for group in _CHARACTER.findall(bytes(raw))]
    assert groups == list(bytes(raw).decode(errors="replace"))


def test_the_alignment_puts_matching_tokens_in_one_row_and_prints_text_as_text():
    transcript = policy("gpt2").from_text(Row("Say"), " unhappy [red]\x1b")
    codecs = {"policy": policy("gpt2"), "critic": critic("bpe"), "scorer": scorer("bert")}
    console = Console(file=io.StringIO(), width=100)
    views = {role: (c.vocabulary, [c.encode(transcript)]) for role, c in codecs.items()}
    show(console, transcript, views)
    printed = console.file.getvalue()
    assert "Say unhappy [red]\\x1b<|endoftext|>" in printed
    assert "\x1b" not in printed
    rows = [[cell.strip() for cell in line.split("│")[1:-1]] for line in printed.splitlines()]
    assert ["·unhappy", "·|u|n|h|a|p|p|y", "·unhappy"] in rows
