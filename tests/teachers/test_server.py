"""A teacher behind a server gives what the same model gives in a worker."""

import json
from contextlib import closing

import pytest

from actors.bridge import ReferenceCodec, Row
from actors.config import TextConfig
from actors.errors import RunError
from actors.roles.reference import Reference
from actors.roles.served_teacher import ServedTeacher
from actors.teachers.config import LocalTeacherConfig, ServedTeacherConfig
from orchestrator.data.briefing import Briefing
from tests.bridge.episodes import Move, chain, play
from tests.models.test_episodes import played
from tests.teachers.completions import CompletionsServer
from tests.tiny import tiny_model
from tests.training.roles import policy_codec

ROLE = "teachers.big"


@pytest.fixture(scope="module")
def folder():
    return tiny_model("gpt_neox", "pieces")


@pytest.fixture(scope="module")
def sample():
    return policy_codec(tiny_model()).from_text(Row("Say:"), "some words")


def ask(server, folder, samples, **settings):
    config = ServedTeacherConfig(model=folder, url=f"{server.url}/v1", **settings)
    codec = ReferenceCodec.load(ROLE, config, samples[0].fingerprint, None)
    with closing(ServedTeacher(config, codec)) as teacher:
        return teacher.logprobs(samples)


def test_a_flaky_server_gives_the_log_probs_of_a_local_teacher_on_branching_episodes(folder):
    episodes, _ = played(tiny_model())
    local = Reference(LocalTeacherConfig(model=folder), episodes[0].fingerprint, 1.0, ROLE)
    with CompletionsServer(folder, faults=[503, "hangup"]) as server:
        served = ask(server, folder, episodes, served_model="big")
    assert {request.body["model"] for request in server.requests} == {"big"}
    for found, expected in zip(served, local.logprobs(episodes), strict=True):
        assert found.logprobs == pytest.approx(expected.logprobs, abs=1e-4)


@pytest.mark.vllm
def test_the_request_and_the_stand_ins_reply_are_those_of_vllms_protocol(folder, sample):
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest, CompletionResponse

    with CompletionsServer(folder) as server:
        ask(server, folder, [sample])
    body = server.requests[0].body
    assert not CompletionRequest(**body).model_extra
    reply = server.answer("/v1/completions", body)
    theirs = CompletionResponse(**reply).model_dump(mode="json")
    assert theirs["choices"][0]["prompt_logprobs"] == reply["choices"][0]["prompt_logprobs"]


def test_a_rejected_sample_is_dropped_or_ends_the_run_and_the_key_stays_secret(
    folder, sample, monkeypatch
):
    monkeypatch.setenv("TEACHER_KEY", "hunter2")
    settings = {"api_key_env": "TEACHER_KEY", "concurrency": 1}
    with CompletionsServer(folder, faults=[400, None, 400], key="hunter2") as server:
        dropped, kept = ask(server, folder, [sample, sample], on_error="drop", **settings)
        with pytest.raises(RunError, match=rf"400.*\[key\].*set {ROLE}.on_error to drop$"):
            ask(server, folder, [sample], **settings)
        with pytest.raises(RunError, match=rf"^{ROLE}: .* refused access"):
            ask(server, folder, [sample])
    assert dropped.by == ROLE
    assert "hunter2" not in dropped.reason
    assert len(kept.logprobs) > 0


@pytest.mark.parametrize("nothing", [-9999.0, -float("inf"), None])
def test_a_token_without_probability_fails_its_sample_unless_it_is_in_the_prompt(
    folder, sample, nothing
):
    def reply_with_nothing_at(place):
        reply = server.answer("/v1/completions", server.requests[0].body)
        (entry,) = reply["choices"][0]["prompt_logprobs"][place].values()
        entry["logprob"] = nothing
        return json.dumps(reply).encode()

    with CompletionsServer(folder) as server:
        (usual,) = ask(server, folder, [sample])
    with CompletionsServer(folder, faults=map(reply_with_nothing_at, [1, -1, -1])) as faulty:
        kept, dropped = ask(faulty, folder, [sample, sample], on_error="drop", concurrency=1)
        with pytest.raises(RunError, match=rf"no probability.* set {ROLE}.on_error to drop$"):
            ask(faulty, folder, [sample])
    assert kept.logprobs == pytest.approx(usual.logprobs)
    assert "no probability" in dropped.reason


def test_a_404_names_its_two_usual_causes(folder, sample):
    causes = rf"404.* ends in /v1.* as 'big', set {ROLE}.served_model"
    with CompletionsServer(folder, faults=[404]) as server, pytest.raises(RunError, match=causes):
        ask(server, folder, [sample], served_model="big")


def test_a_server_without_prompt_log_probs_or_with_another_tokenizer_is_refused(folder, sample):
    plain = b'{"choices": [{"text": "a", "prompt_logprobs": null}]}'
    with CompletionsServer(folder, faults=[plain]) as server:
        with pytest.raises(RunError, match="must answer `prompt_logprobs`"):
            ask(server, folder, [sample])
        with pytest.raises(RunError, match="has another tokenizer"):
            ask(server, tiny_model("llama", "bpe"), [sample])


@pytest.mark.parametrize("tokenizer", ["bytes", "bpe"])
def test_a_teacher_of_either_vocabulary_reads_its_own_prompt_and_then_the_policys_turns(tokenizer):
    policy, config = policy_codec(tiny_model()), TextConfig(model=tiny_model("llama", tokenizer))
    ids = policy.vocabulary.tokenizer.encode
    moves = chain(("2+2?", ids("x")), ("Again", ids("y")))
    episode, _ = play(policy, moves, row=Row("2+2?", {"solution": "4</s>"}))
    teacher = LocalTeacherConfig(model=config.model, prompt_template="{{prompt}} ({{solution}})")
    codec = ReferenceCodec.load(ROLE, teacher, episode.fingerprint, None)
    (tokens,), _ = codec.sequences(Briefing(ROLE, teacher.prompt_template).transcript(episode))
    decode = codec.vocabulary.tokenizer.decode
    assert decode(tokens.ids[: tokens.prompt_length], skip_special_tokens=True) == "2+2? (4</s>)"
    assert decode(tokens.ids[tokens.reads + 1]) == "xy"
    assert "Again" in decode(tokens.ids)


@pytest.mark.parametrize(
    ("anew", "expected"),
    [
        (["2+2?", "Higher"], ["2+2? (4)", "Higher"]),
        (["Recall", "2+2?", "Higher"], ["Recall", "2+2? (4)", "Higher"]),
        (["2+2?", "2+2?"], ["2+2? (4)", "2+2?"]),
        (["Higher"], ["Higher"]),
    ],
)
def test_a_new_sequence_has_its_task_reworded_and_no_observation(anew, expected):
    policy = policy_codec(tiny_model())
    actions = policy.vocabulary.tokenizer.encode("x")
    messages = [{"role": "user", "content": text} for text in anew]
    moves = [Move(None, "2+2?", actions), Move(None, messages, actions)]
    episode, _ = play(policy, moves, row=Row("2+2?", {"solution": "4"}))
    first, second = Briefing(ROLE, "{{prompt}} ({{solution}})").transcript(episode).turns
    assert first.prompt == "2+2? (4)"
    assert [message["content"] for message in second.prompt] == expected
