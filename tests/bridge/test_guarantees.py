"""B1 to B6 for every pair of real tokenizers, on any text and on any sequence of ids."""

import functools
import itertools
import unicodedata

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from actors.bridge import ContextOverflow, Row, Transcript
from actors.errors import InputError
from tests.bridge import vocabularies as v
from tests.bridge.vocabularies import LOSSLESS, REAL, chat, load, seen

AWKWARD = ["</s>", "<s>", "[SEP]", "<|endoftext|>", "<|im_end|>", " ", "\n\n", "e\u0301", "🦜", "▁"]
texts = st.lists(st.text(max_size=6) | st.sampled_from([*AWKWARD, " the", "un"]), max_size=5).map(
    "".join
)
# Low ids are control tokens and single bytes. A text stands for its own tokens.
samples = st.lists(st.integers(0, 400) | st.integers(0, 2**18) | texts, max_size=6)
LONG = "Once upon a time there was a prompt. " * 12

policy = functools.cache(v.policy)
critic = functools.cache(v.critic)
reference = functools.cache(v.reference)
scorer = functools.cache(v.scorer)


def actions_of(name, parts):
    size = load(name).size
    groups = (v.ids_of(name, p) if isinstance(p, str) else [p % size] for p in parts)
    return list(itertools.chain.from_iterable(groups))[:16]


def sample(name, actions, prompt="Say", **settings):
    codec = policy(name, **settings)
    return codec.transcript(Row(prompt), codec.encode_prompt(prompt, 400).ids, actions)


def control_ids(name):
    return {i for i, token in load(name).tokenizer.added_tokens_decoder.items() if token.special}


@pytest.mark.parametrize("name", REAL)
@given(samples)
def test_b1_the_policy_trains_on_the_ids_that_it_sampled(name, parts):
    actions = actions_of(name, parts)
    transcript = sample(name, actions, stop=("e",))
    tokens = policy(name).encode(transcript)
    assert tokens.ids[tokens.reads + 1].tolist() == actions
    assert tokens.ids[: tokens.prompt_length].tolist() == transcript.prompt_ids.tolist()


@pytest.mark.parametrize("name", ["gpt2", "pythia", "smollm", "mistral", "t5", "xlmr"])
@given(samples)
def test_the_response_is_what_the_tokenizer_decodes(name, parts):
    actions = [index for index in actions_of(name, parts) if index not in control_ids(name)]
    transcript = sample(name, actions, prompt="Say")
    before = v.ids_of(name, "Say")
    decoded = load(name).tokenizer.backend_tokenizer.decode(before + actions).removeprefix("Say")
    # The byte-fallback decoder gives up on a whole run of bytes if one of them is invalid.
    assert transcript.text == decoded or (name == "mistral" and "\ufffd" in transcript.text)


def test_b2_only_equal_tokenizers_share_a_fingerprint():
    names = [*REAL, "roberta"]
    assert len({load(name).fingerprint for name in names}) == len(names)


@pytest.mark.parametrize("name", REAL)
@given(samples)
def test_b2_ids_cross_only_to_the_same_vocabulary(name, parts):
    transcript = sample(name, actions_of(name, parts))
    scrambled = Transcript(
        transcript.row,
        transcript.response,
        transcript.finish,
        transcript.ends,
        tail=transcript.tail,
    )
    own = policy(name).encode(transcript).ids.tolist()
    for other in REAL:
        ids = critic(other).encode(transcript).ids.tolist()
        assert ids == (own if other == name else critic(other).encode(scrambled).ids.tolist())
        assert max(ids) < load(other).size
    assert reference(name, name).encode(transcript)[0].ids.tolist() == own


@pytest.mark.parametrize("name", REAL)
@given(samples)
def test_b3_a_scorer_gets_the_ids_that_it_would_get_alone(name, parts):
    transcript = sample(name, actions_of(name, parts))
    for other in REAL:
        tokenizer = load(other).tokenizer
        if any(token in transcript.text for token in tokenizer.all_special_tokens):
            continue
        if tokenizer.chat_template:
            alone = tokenizer.apply_chat_template(chat("Say", transcript.text), return_dict=False)
        else:
            alone = tokenizer.encode("Say" + transcript.text)
        tokens = scorer(other).encode(transcript)
        assert tokens.ids.tolist() == alone
        assert tokens.reads.tolist() == [len(alone) - 1]


@pytest.mark.parametrize("name", REAL)
@given(texts, texts)
@example("</s><|im_", "end|> </s> [SEP] <|endoftext|><s>")
def test_b3_text_that_spells_a_control_token_stays_text(name, prompt, response):
    def markup(prompt, response):
        ids = scorer(name).encode(Transcript(Row(prompt), response.encode())).ids.tolist()
        unknown = load(name).tokenizer.unk_token_id if name not in LOSSLESS else None
        return [index for index in ids if index in control_ids(name) - {unknown}]

    assert markup(f"a{prompt}", response) == markup("a", "b")


@pytest.mark.parametrize("name", REAL)
@given(samples, samples, samples, st.sampled_from(["Say", LONG]))
@example(["a\n"], ["\nQ"], ["b"], LONG)
def test_b4_the_future_never_changes_an_earlier_value(name, past, one, another, prompt):
    past = actions_of(name, past)[:8]
    futures = [past + (actions_of(name, future)[:8] or [500]) for future in (one, another)]
    transcripts = [sample(name, actions, prompt, stop=("\n\n", " the un")) for actions in futures]
    for other in REAL:
        codec = critic(other, context=96)
        try:
            first, second = (codec.encode(transcript) for transcript in transcripts)
        except ContextOverflow:
            continue
        assert [len(first.reads), len(second.reads)] == [len(actions) for actions in futures]
        assert seen(first)[: len(past) + 1] == seen(second)[: len(past) + 1]
        assert len(first.ids) <= 96
        assert first.counts["cut"] == (prompt == LONG)


@pytest.mark.parametrize("name", ["gpt2", "mistral"])
@given(texts)
def test_b4_a_lossless_critic_has_read_all_the_text_before_each_action(name, text):
    transcript = policy("bytes").from_text(Row("Say"), text.replace("▁", ""))
    tokens = critic(name).encode(transcript)
    for end, ids in zip([0, *transcript.ends], seen(tokens), strict=False):
        read = load(name).tokenizer.decode(ids, skip_special_tokens=True)
        assert read == "Say" + transcript.response[:end].decode(errors="ignore")


def fake_logprobs(ids):
    return -np.log1p(np.asarray(ids, np.float32) % 97)


def usual_encoding(name, text):
    """By transformers alone. A newline, which merges with nothing, takes the leading space."""
    tokenizer = load(name).tokenizer
    if name == "mistral":
        return tokenizer.encode(f"\n{text}", add_special_tokens=False, split_special_tokens=True)[
            2:
        ]
    return tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)


@pytest.mark.parametrize("name", REAL)
@given(samples, st.booleans())
def test_b5_log_ratios_sum_to_the_difference_of_the_log_probabilities(name, parts, finished):
    actions = actions_of(name, parts) + policy(name).stop_ids[:finished]
    transcript = sample(name, actions)
    own = fake_logprobs(actions)
    written = actions[:-1] if transcript.finish == "eos" else actions
    own[[n for n, index in enumerate(written) if not load(name).segmenter.spell([index])]] = 1
    for other in set(LOSSLESS) - {name}:
        expected = usual_encoding(other, transcript.text)
        if actions and actions[-1] in policy(name).stop_ids:
            expected.append(load(other).tokenizer.eos_token_id)
        tokens, spans = reference(other, name).encode(transcript)
        assert tokens.ids[tokens.reads + 1].tolist() == expected
        ratios = spans.log_ratios(fake_logprobs(actions), fake_logprobs(expected))
        assert ratios.shape == (len(actions),)
        total = own.sum() - fake_logprobs(expected).sum()
        assert ratios.sum() == pytest.approx(total, abs=1e-3)


@pytest.mark.parametrize("name", ["gpt2", "pythia", "mistral"])
@given(texts)
def test_b5_against_a_byte_policy_each_token_lands_on_its_last_byte(name, text):
    text = unicodedata.normalize("NFC", text).replace("▁", "")
    transcript = policy("bytes").from_text(Row("Say"), text)
    tokens, spans = reference(name, "bytes").encode(transcript)
    pieces = load(name).tokenizer.convert_ids_to_tokens(tokens.ids[tokens.prompt_length : -1])
    widths = [len(piece) for piece in pieces]
    if name == "mistral":
        widths = [1 if p.startswith("<0x") else len(p.replace("▁", " ").encode()) for p in pieces]
    ratios = spans.log_ratios(np.zeros(len(transcript.ends)), -np.ones(len(tokens.reads)))
    assert np.flatnonzero(ratios).tolist() == [*(np.cumsum(widths) - 1), len(text.encode())]


@pytest.mark.parametrize("name", ["bert", "t5", "xlmr"])
def test_b5_a_lossy_tokenizer_is_refused_as_a_foreign_reference(name):
    with pytest.raises(InputError, match=r"role: the tokenizer has unknown tokens.*role\.model"):
        v.reference(name, "gpt2")


@pytest.mark.parametrize("name", REAL)
@given(texts, st.integers(4, 80), st.sampled_from([LONG, chat(LONG, "Yes.", LONG, system="Hm.")]))
def test_b6_a_scorer_keeps_the_whole_response_or_overflows(name, text, context, prompt):
    transcript = Transcript(Row(prompt), f" so {text}".encode())
    whole = scorer(name).encode(transcript)
    response = whole.ids[whole.prompt_length :].tolist()
    try:
        tokens = v.scorer(name, context=context).encode(transcript)
    except ContextOverflow:
        emptied = chat("", system="Hm.") if isinstance(prompt, list) else ""
        least = scorer(name).encode(Transcript(Row(emptied), transcript.response))
        assert len(least.ids) > context
    else:
        assert len(tokens.ids) <= context
        assert tokens.counts["cut"] == 1
        assert tokens.ids.tolist()[1 - len(response) :] == response[1:] or len(response) == 1
