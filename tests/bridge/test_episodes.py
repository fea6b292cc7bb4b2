"""E1 to E6 over the families of tokenizers, on any tree of turns and any sequence of ids."""

import functools
import io
import json
import pickle

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console
from tokenizers import Tokenizer, decoders, models

from actors.bridge import (
    ContextOverflow,
    PairCodec,
    PolicyCodec,
    Row,
    Transcript,
    Vocabulary,
)
from actors.config import RolloutConfig, TextConfig
from actors.errors import InputError
from actors.types.context import Context
from actors.types.episode import Ask
from actors.types.trajectory import Key, Trajectory
from orchestrator.check.crossing import show_episode
from orchestrator.checkpoint import trajectories
from orchestrator.config.loader import load as load_config
from orchestrator.config.schema import TrainConfig
from tests.bridge import vocabularies as v
from tests.bridge.episodes import Move, as_sampled, chain, play, read
from tests.bridge.test_guarantees import actions_of, control_ids, samples, texts
from tests.bridge.vocabularies import chat, ids_of, load, text_of
from tests.runs import Run, tiny_settings
from tests.tiny import tiny_model

LOSSLESS = ["gpt2", "smollm", "mistral"]
FAMILIES = [*LOSSLESS, "bert", "t5"]
TAGGED = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
PLAIN = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
INSTRUCTED = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
policy, critic, reference, scorer = map(
    functools.cache, (v.policy, v.critic, v.reference, v.scorer)
)
observations = st.lists(texts.map(lambda text: {"role": "user", "content": text}), max_size=2)
# Each turn goes back this many turns for the one to continue. Too far back starts a sequence.
trees = st.lists(
    st.tuples(st.sampled_from([1, 1, 1, 2, 3]), observations, samples, st.booleans()),
    min_size=2,
    max_size=5,
)


def moves_of(name, tree):
    moves = []
    for number, (back, observed, parts, ends) in enumerate(tree):
        actions = actions_of(name, parts)[:8] + policy(name).stop_ids[:1] * ends
        after = number - back if back <= number else None
        moves.append(Move(after, chat("Say") + observed if after is None else observed, actions))
    return moves


def said(name, text):
    return [*ids_of(name, text), policy(name).stop_ids[-1]]


def game(name, turns, observation="lower"):
    moves = chain(*((f"{observation} {n}", said(name, f"guess {n}")) for n in range(turns)))
    return play(policy(name), moves)[0]


@pytest.mark.parametrize("name", FAMILIES)
@given(trees)
def test_e1_and_e2_each_action_and_nothing_else_trains_once_in_its_sampled_context(name, tree):
    moves = moves_of(name, tree)
    episode, shown = play(policy(name, stop=("e",)), moves)
    for move, prompt in zip(moves, shown, strict=True):
        earlier = [] if move.after is None else shown[move.after] + moves[move.after].actions
        assert prompt[: len(earlier)] == earlier
    sequences, expected = policy(name).sequences(episode), as_sampled(moves, shown)
    assert read(sequences) == expected
    assert len(sequences) == len(set(range(len(moves))) - {move.after for move in moves})
    assert read(critic(name, context=4096).sequences(episode)) == expected
    assert read(reference(name, name, context=4096).sequences(episode)[0]) == expected


@pytest.mark.parametrize("context", [48, 4096])
@pytest.mark.parametrize("name", FAMILIES)
@given(trees, st.sampled_from(FAMILIES), st.integers(0, 8))
def test_e3_nothing_after_an_action_changes_what_the_critic_has_read(name, context, tree, other, n):
    moves, codec = moves_of(name, tree), critic(other, context=context)
    kept = len(moves) // 2
    sooner = [*moves[:kept], moves[kept]._replace(actions=moves[kept].actions[:n])]
    try:
        whole, part = (codec.sequences(play(policy(name), m)[0]) for m in (moves, sooner))
    except ContextOverflow:
        return
    inputs, first = ([ids for ids, _ in read(each)] for each in (whole, part))
    assert len(inputs) == sum(len(move.actions) for move in moves)
    assert inputs[: len(first)] == first
    assert all(len(tokens.ids) <= context for tokens in whole)


@pytest.mark.parametrize("name", FAMILIES)
@given(trees, st.sampled_from(LOSSLESS))
def test_e4_a_references_log_probs_land_on_the_turn_that_they_score(name, tree, other):
    moves, codec = moves_of(name, tree), reference(other, name, context=4096)
    episode, _ = play(policy(name), moves)
    sequences, spans = codec.sequences(episode)
    targets = np.array([target for _, (target,) in read(sequences)], np.int32)
    assert len(spans.actions) == sum(len(move.actions) for move in moves)
    start = 0
    for turn in episode.turns:
        own = targets[(start <= spans.reads) & (spans.reads < start + len(turn.ends))]
        alone = Transcript(Row("Say"), turn.sampled, turn.finish, turn.ends)
        tokens, _ = codec.encode(alone)
        expected = turn.action_ids if other == name else tokens.ids[tokens.prompt_length :]
        assert own.tolist() == expected.tolist()
        start += len(turn.ends)


@pytest.mark.parametrize(
    ("name", "template"),
    [("smollm", None), ("mistral", INSTRUCTED), ("mistral", TAGGED), ("gpt2", TAGGED)],
    ids=["smollm", "instructed", "tagged pieces", "tagged bytes"],
)
def test_every_role_gets_the_ids_of_its_templates_own_rendering(name, template):
    messages = chat("Guess.", "four", "Lower!", "two", "Higher: é", "three")
    tokenizer = load(name, template).tokenizer
    whole = tokenizer.apply_chat_template(messages, return_dict=False)
    expected = whole[: len(whole) - whole[::-1].index(tokenizer.eos_token_id)]
    own, row = policy(name, template=template), Row(messages[:1])
    assert own.encode(own.from_messages(row, messages[1:])).ids.tolist() == expected

    foreign = policy("bpe").from_messages(row, messages[1:])
    tokens, _ = reference(name, "bpe", template=template).encode(foreign)
    assert tokens.ids.tolist() == expected
    valued = critic(name, template=template).encode(foreign)  # It splits where the policy did.
    assert text_of(name, valued.ids) == text_of(name, expected[:-1])
    assert scorer(name, template=template).encode(foreign).ids.tolist() == whole


@pytest.mark.parametrize(
    ("settings", "written", "appended"),
    [
        ({"template": TAGGED}, " a<|endoftext|>", "\n<user> b<|endoftext|>\n<assistant>"),
        ({"template": TAGGED}, " a", "<|endoftext|>\n<user> b<|endoftext|>\n<assistant>"),
        (
            {"template": TAGGED, "stop": ("</answer>",)},
            " a</answer>",
            "<|endoftext|>\n<user> b<|endoftext|>\n<assistant>",
        ),
        ({"template": PLAIN, "stop": ("\n\nuser:",)}, " a\n\nuser:", " b\n\nassistant:"),
        ({"template": PLAIN}, " a\n<|endoftext|>", "\n\nuser: b\n\nassistant:"),
        ({}, " a<|endoftext|>", "\n\nb\n\n"),
        ({}, " a", "<|endoftext|>\n\nb\n\n"),
    ],
    ids=["ended", "cut off", "stopped", "stopped in markup", "plain", "none", "none, cut off"],
)
def test_a_turn_is_closed_once_however_it_stopped(settings, written, appended):
    moves = chain(("Say", ids_of("gpt2", written)), ("b", [0]))
    episode, _ = play(policy("gpt2", **settings), moves)
    assert text_of("gpt2", episode.prompt_ids) == appended


def test_a_vocabulary_of_sixteen_tokens_without_a_template_plays_a_game(tmp_path):
    pieces = ["</s>", "<unk>", *"1234567", *"?+-= ", "\n", "!"]
    backend = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [], unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    tokenizer.save_pretrained(tmp_path)
    transformers.LlamaConfig(vocab_size=16, eos_token_id=0).save_pretrained(tmp_path)
    config = TextConfig(model=str(tmp_path))
    codec = PolicyCodec(Vocabulary.load("policy", config), config, RolloutConfig(max_new_tokens=1))
    codec.check_episode()
    episode, _ = play(codec, chain(("?", [5]), ("-", [3]), ("+", [4])))
    assert tokenizer.decode(codec.encode(episode).ids) == "?4</s>\n\n-\n\n2</s>\n\n+\n\n3"


def test_a_short_context_keeps_the_task_and_the_latest_whole_turns():
    episode = game("gpt2", 40)
    codecs = critic("smollm", context=200), reference("smollm", "gpt2", context=200)
    for sequences in (codecs[0].sequences(episode), codecs[1].sequences(episode)[0]):
        assert 1 < len(sequences) < 10
        for tokens in sequences[1:]:
            text, turn = text_of("smollm", tokens.ids), tokens.stretches[0].turn
            assert tokens.counts["cut"]
            assert len(tokens.ids) <= 200
            assert "user\nlower 0<|im_end|>\n<|im_start|>assistant\nguess " in text
            assert f"guess {turn - 1}<|im_end|>\n<|im_start|>user\nlower {turn}<" in text


def test_only_a_turn_that_is_too_long_by_itself_overflows():
    codecs = critic("bpe", context=24), reference("bpe", "gpt2", context=24)
    wordy = chain(("Say", [64]), ("b " * 99, [65]), ("c", [66]))
    for codec in codecs:
        codec.sequences(play(policy("gpt2"), wordy)[0])
        with pytest.raises(ContextOverflow, match="the limit is 24"):
            codec.sequences(play(policy("gpt2"), chain(("Say", [257] * 30), ("b", [65])))[0])


def test_e5_a_scorer_reads_the_branch_that_leads_to_the_last_turn():
    moves = [Move(a, o, said("gpt2", o.lower())) for a, o in [(None, "A"), (0, "B"), (0, "C")]]
    episode, _ = play(policy("gpt2"), moves)
    assert (episode.messages, episode.text) == (chat("A", "a", "C", "c"), "c")
    assert episode.row.prompt == "The data's prompt"
    bert = load("bert").tokenizer
    assert scorer("bert").encode(episode).ids.tolist() == bert.encode("A a C c")
    paired = PairCodec(load("bert"), TextConfig(model="bert")).encode(episode)
    assert paired.ids.tolist() == bert.encode("A a C", "c")


def test_a_prefill_and_its_continuation_are_one_earlier_turn():
    moves = chain((chat("A", "Sure,"), said("gpt2", " yes")), ("B", said("gpt2", "b")))
    tokens = scorer("smollm").encode(play(policy("gpt2"), moves)[0])
    whole = chat("A", "Sure, yes", "B", "b")
    assert text_of("smollm", tokens.ids) == load("smollm").tokenizer.apply_chat_template(
        whole, tokenize=False
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_e6_an_observation_cannot_spell_a_control_token(name):
    controls = control_ids(name) - {load(name).tokenizer.unk_token_id}
    spelled = " ".join(load(name).tokenizer.convert_ids_to_tokens(sorted(controls)[:20]))

    def markup(observation):
        own, foreign = (game(each, 2, observation) for each in (name, "bytes"))
        views = [policy(name).encode(own), critic(name).encode(foreign)]
        views += [scorer(name).encode(foreign)]
        views += [reference(name, "bytes").encode(foreign)[0]] if name in LOSSLESS else []
        return [[index for index in view.ids.tolist() if index in controls] for view in views]

    assert markup(spelled) == markup("x")


@pytest.mark.parametrize(
    ("loop", "complaint"),
    [
        ("messages if m.role != 'user' or m == messages[0]", "leaves out a later user message"),
        ("messages if m.role != 'tool'", "leaves out"),
        ("messages if not (messages | length > 2 and raise_exception('No'))", "fails on messages"),
    ],
)
def test_a_template_that_cannot_write_an_episode_is_refused_early(loop, complaint):
    template = f"{{{{ tools }}}}{{% for m in {loop} %}}{{{{ m.values() | join }}}}{{% endfor %}}"
    tools = [{"type": "function", "function": {"name": "f"}}] * ("'tool'" in loop)
    for make in (policy, critic, scorer, functools.partial(reference, of="bytes")):
        codec = make("bpe", template=template)
        codec.check("Say", tools)
        with pytest.raises(InputError, match=f"role: the chat template {complaint}.*role.template"):
            codec.check_episode(tools)


def stored(transcript):
    arrays = np.zeros(1, np.float32), np.zeros(1, np.int32)
    return trajectories.encode([Trajectory(Key(1, 0, 0), transcript, *arrays, {"policy": {}})])


@given(trees)
def test_a_stored_episode_comes_back_the_same(tree):
    moves = moves_of("gpt2", tree)
    episode, shown = play(policy("gpt2", stop=("e",)), moves)
    back = trajectories.decode(stored(episode))[0].transcript
    assert read(policy("gpt2").sequences(back)) == as_sampled(moves, shown)
    for view in ("observed", "action_bytes", "finish", "message"):
        assert [getattr(t, view) for t in back.turns] == [getattr(t, view) for t in episode.turns]
    assert back.messages == episode.messages


def test_an_episode_of_the_rows_prompt_and_one_turn_is_a_single_response():
    codec, row, actions = policy("smollm"), Row("Say"), said("smollm", "it is")
    single = codec.transcript(row, codec.encode_prompt("Say", 99).ids, actions)
    episode, _ = play(codec, chain(("Say", actions)), row=row)
    assert stored(episode) == stored(single)
    assert single.action_bytes == [b"it", b" is", b""]


def test_what_is_stored_and_sent_grows_in_step_with_the_turns():
    few, many = game("smollm", 10), game("smollm", 100)
    assert many.tokens == len(policy("smollm").encode(many).ids)
    for size in (stored, pickle.dumps):
        assert len(size(many)) < 11 * len(size(few))


def test_turns_that_were_never_sampled_leave_no_gap():
    codec, turns = policy("gpt2"), {}
    for ask in (Ask(1, None, "A"), Ask(4, 1, "B")):
        context = Context.of(ask, turns)
        shown = codec.encode_context(context).ids
        turns[ask.turn] = codec.transcript(Row("A"), shown, ids_of("gpt2", "x"), context)
    assert Transcript.joined(turns).messages == chat("A", "x", "B", "x")


def test_the_bridge_command_shows_a_conversation_turn_by_turn(tmp_path):
    rewards = {"rm": {"kind": "model", "model": tiny_model("bert", "wordpiece", labels=1)}}
    config = load_config(TrainConfig, str(Run(tiny_settings(tmp_path, rewards=rewards)).config), ())
    file, console = tmp_path / "talk.json", Console(file=io.StringIO(), width=120)
    file.write_text(json.dumps(chat("Say", "one", "[red]", "unhappy")))
    show_episode(console, config, str(file))
    inputs, first, second = console.file.getvalue().split("Turn ")
    assert r"Say\n\none</s>\n\n[red]\n\nunhappy</s>" in inputs
    assert "rewards.rm" not in first
    assert "h|a|p|p|y" in second
    for bad, complaint in (("{", "cannot read"), (json.dumps(chat("Say")), "needs a prompt")):
        file.write_text(bad)
        with pytest.raises(InputError, match=f"--messages: .*{complaint}"):
            show_episode(console, config, str(file))
