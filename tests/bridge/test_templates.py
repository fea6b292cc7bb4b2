import pytest

from actors.bridge import ContextOverflow, Row, Transcript
from actors.errors import InputError
from tests.bridge.vocabularies import chat, critic, load, policy, scorer, supervised, text_of

TAGGED = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role[0] }}]{{ m.content | trim }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[a]{% endif %}"
)
THINKING = TAGGED.replace("%}[a]{%", "%}[a]<think>\n{%")
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}"
INST = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %}{{ ' ' + m.content + eos_token }}{% endif %}{% endfor %}"
)


def scored(prompt, response, name="bytes", **settings):
    tokens = scorer(name, **settings).encode(Transcript(Row(prompt), response.encode()))
    return text_of(name, tokens.ids)


@pytest.mark.parametrize("template", [None, TAGGED])
def test_there_is_one_bos_whoever_writes_it(template):
    codec = policy("pieces", template=template)
    shown = codec.encode_prompt("hi", 50).ids.tolist()
    assert (shown[0], shown.count(1)) == (1, 1)
    trained = codec.encode(codec.from_text(Row("hi"), "yes"))
    assert trained.ids[: trained.prompt_length].tolist() == shown


def test_a_rejected_system_message_is_found_with_the_setting_that_resolves_it():
    prompt, template = chat("Hi", system="Be kind"), NO_SYSTEM + TAGGED
    with pytest.raises(InputError, match=r"no system.*role\.system_messages"):
        scorer("bytes", template=template).check(prompt)
    merged = scored(prompt, "Yo", template=template, system_messages="merge")
    assert merged == "<s>[u]Be kind\n\nHi</s>[a]Yo</s>"
    dropped = scored(prompt, "Yo", template=template, system_messages="drop")
    assert dropped == "<s>[u]Hi</s>[a]Yo</s>"


def test_a_template_runs_in_a_sandbox():
    with pytest.raises(InputError, match="unsafe"):
        scorer("bytes", template="{{ messages.append(1) }}").check("Hi")


def test_a_template_that_drops_the_answer_is_refused_for_a_scorer():
    with pytest.raises(InputError, match="leaves out the assistant's message"):
        scorer("bytes", template="{{ messages[0].content }}").check("Hi")


def test_a_template_may_trim_text_for_a_scorer_but_not_for_a_critic():
    transcript = policy("bpe").from_text(Row("Hi"), " Yo ")
    assert scored("Hi", " Yo ", template=TAGGED) == "<s>[u]Hi</s>[a]Yo</s>"
    tokens = critic("bytes", template=TAGGED).encode(transcript)
    assert text_of("bytes", tokens.ids) == "<s>[u]Hi</s>[a] Yo "


def test_a_control_token_cannot_be_put_together_from_two_messages():
    joined = "{% for m in messages %}{{ m.content | trim }}{% endfor %}"
    tokens = scorer("bytes", template=joined).encode(Transcript(Row("a</ "), b"s>"))
    assert (text_of("bytes", tokens.ids), len(tokens.ids)) == ("a</s>", 5)


def test_without_a_template_text_is_joined_and_the_terminator_ends_it():
    assert scored("Hi", " Yo", terminator="</s>") == "Hi Yo</s>"
    assert scored(chat("Hi", system="Be kind"), "Yo") == "Be kind\n\nHi\n\nYo"
    assert scored("Hi", " Yo", "smollm", template="") == "Hi Yo"
    assert scored("Hi", "Yo", template=TAGGED, terminator="</s>") == "<s>[u]Hi</s>[a]Yo</s>"


def test_an_encoder_keeps_its_own_frame_around_a_template():
    template = "{% for m in messages %}{{ m.content }} [SEP] {% endfor %}"
    assert scored("Hi", "Yo", "bert", template=template) == "[CLS] hi [SEP] yo [SEP]"


def test_the_space_that_a_template_puts_before_an_answer_is_not_part_of_it():
    codec = policy("mistral", template=INST)
    transcript = codec.from_text(Row("Hi"), "Hello there")
    whole = codec.vocabulary.tokenizer.apply_chat_template(chat("Hi", "Hello there"))["input_ids"]
    assert codec.encode(transcript).ids.tolist() == whole
    assert (transcript.text, transcript.ends.tolist()) == ("Hello there", [5, 11, 11])
    assert codec.round_trips(transcript)


def test_b6_old_turns_go_first_and_then_the_oldest_text():
    codec = policy("bytes", template=TAGGED)
    prompt = chat("one", "two", "three", "four", "five", system="sys")

    def shown(budget):
        return text_of("bytes", codec.encode_prompt(prompt, budget).ids)

    assert codec.prompt_length(prompt) == 50
    assert [codec.encode_prompt(prompt, budget).counts["cut"] for budget in (50, 49)] == [0, 1]
    assert shown(49) == "<s>[s]sys</s>[u]three</s>[a]four</s>[u]five</s>[a]"
    assert shown(35) == "<s>[s]sys</s>[u]five</s>[a]"
    assert shown(14) == "<s>[s]</s>[u]ve</s>[a]"
    assert shown(3) == "[a]"


def test_b6_a_plain_prompt_keeps_its_bos_and_its_end():
    assert text_of("pieces", policy("pieces").encode_prompt("vwxyz", 3).ids) == "<s>yz"


def test_answers_to_a_prompt_longer_than_the_context_still_differ():
    codec = scorer("bert", context=16)
    yes, no = (codec.encode(Transcript(Row("word " * 20), text)) for text in (b"yes", b"no"))
    assert text_of("bert", yes.ids) == "[CLS] " + "word " * 13 + "yes [SEP]"
    assert text_of("bert", no.ids).endswith("word no [SEP]")
    assert (yes.counts["cut"], yes.prompt_length) == (1, 14)
    with pytest.raises(ContextOverflow, match=r"row 7 needs a context of 17 tokens.* 16"):
        codec.encode(Transcript(Row("word ", name="row 7"), b"yes " * 15))


@pytest.mark.parametrize(
    ("name", "template", "spoken"),
    [
        ("smollm", None, "Two.<|im_end|>Four.<|im_end|>"),
        ("bytes", TAGGED, "Two.</s>Four.</s>"),
        ("bytes", None, "Two.</s>Four.</s>"),
        ("mistral", INST, "Two.</s> Four.</s>"),
    ],
)
def test_fine_tuning_learns_every_assistant_turn_after_the_policys_prompt(name, template, spoken):
    prompt = chat("Two.", "Two.", "Three </s>?")
    tokens = supervised(name, template=template).encode(prompt, "Four.")
    assert text_of(name, tokens.ids[tokens.reads + 1]) == spoken
    shown = policy(name, template=template).encode_prompt(prompt, 100)
    assert tokens.ids[: tokens.prompt_length].tolist() == shown.ids.tolist()


def test_a_prefilled_thinking_tag_belongs_to_the_prompt_and_is_written_once():
    tokens = supervised("bytes", template=THINKING).encode("Hi", "<think>\nhm</think>Yo")
    assert text_of("bytes", tokens.ids) == "<s>[u]Hi</s>[a]<think>\nhm</think>Yo</s>"
    assert text_of("bytes", tokens.ids[tokens.reads + 1]) == "hm</think>Yo</s>"


def test_the_policys_prompt_is_what_transformers_renders():
    prompt = chat("Hi", "Yo", "And?", system="Be kind")
    expected = load("smollm").tokenizer.apply_chat_template(prompt, add_generation_prompt=True)
    assert policy("smollm").encode_prompt(prompt, 100).ids.tolist() == expected["input_ids"]


def test_a_template_that_writes_only_the_question_is_enough_for_a_policy():
    codec = policy("bytes", template="Q: {{ messages[0].content }} A:")
    codec.check("Hi")
    assert (
        text_of("bytes", codec.encode(codec.from_text(Row("Hi"), " Yo")).ids) == "Q: Hi A: Yo</s>"
    )
