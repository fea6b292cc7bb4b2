"""Hosted judges, played with the openai package's own request, reply and error types."""

import logging
import re

import openai
import pytest
import tenacity
from openai.types import ErrorObject
from openai.types.chat import ChatCompletion
from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming
from pydantic import TypeAdapter

from actors.errors import RunError
from actors.rewards import endpoint
from actors.settings import FromEnvironment
from orchestrator.telemetry.report import write_report
from tests.rewards.samples import rewarder, samples, score, values
from tests.runs import InProcess, tiny_settings
from tests.servers import MockServer, RewardServer

REQUEST = TypeAdapter(CompletionCreateParamsNonStreaming)
FOUR = samples("a", "b", "c", "d")


@pytest.fixture(autouse=True)
def _no_backoff(monkeypatch):
    monkeypatch.setattr(endpoint, "BACKOFF", tenacity.wait_none())


def error(status, message, kind="invalid_request_error", headers=None, **more):
    return (
        status,
        headers or {},
        {"error": ErrorObject(message=message, type=kind, **more).to_dict()},
    )


NO_QUOTA = error(429, "You exceeded your current quota.", "insufficient_quota")
NO_CREDIT = error(400, "Your credit balance is too low.")


def reasoning_model(body):
    if "max_tokens" in body:
        text = "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
        return error(400, text, param="max_tokens", code="unsupported_parameter")
    if body.get("temperature", 1) != 1:
        text = "Unsupported value: 'temperature' does not support this value with this model."
        return error(400, text, param="temperature", code="unsupported_value")
    return None


class Service(MockServer):
    """Gives 7, unless `objection(body)` gives an error. `message` goes over the reply's."""

    def __init__(self, objection=lambda body: None, finish="stop", message=None, **faults):
        super().__init__(**faults)
        self.objection, self.finish, self.message = objection, finish, message

    def answer(self, path, body):
        taken = REQUEST.validate_python(body)
        assert taken | {"messages": list(taken["messages"])} == body
        if refusal := self.objection(body):
            return refusal
        verdict = re.search(r"SCORE-\w+", body["messages"][0]["content"])[0] + ": 7"
        message = {"role": "assistant", "content": verdict}
        choice = {"index": 0, "finish_reason": self.finish, "message": message}
        reply = ChatCompletion(
            id="1", created=0, model=body["model"], object="chat.completion", choices=[choice]
        ).model_dump(mode="json")
        reply["choices"][0]["message"] |= self.message(verdict) if self.message else {}
        return reply


def ask(service, batch=FOUR, **settings):
    return score("judge", batch, **{"base_url": f"{service.url}/v1", "model": "m"} | settings)


def test_a_reasoning_model_is_asked_as_it_wants_to_be_and_only_once_in_vain(caplog):
    with Service(reasoning_model) as service:
        settings = {"base_url": service.url, "model": "m", "request_args": {"max_tokens": 99}}
        with rewarder("judge", **settings) as judge:
            assert values(judge.score(FOUR)) == [7] * 4
            service.requests.clear()
            judge.score(FOUR)
    assert [each.body["max_completion_tokens"] for each in service.requests] == [99] * 4
    assert len(caplog.messages) == 2


def test_an_argument_of_the_users_that_the_judge_rejects_is_named_and_not_dropped():
    with Service(reasoning_model) as service, pytest.raises(RunError) as caught:
        ask(service, request_args={"temperature": 0.3}, on_error="drop")
    assert str(caught.value).startswith("rewards.it.request_args.temperature: the judge rejects it")


def test_a_400_for_one_sample_fails_it_alone_even_if_it_is_first_and_names_an_argument():
    def filtered(body):
        question = body["messages"][1]["content"]
        return "temperature" in question and error(400, question, code="content_filter")

    with Service(filtered) as service:
        scores = ask(service, samples("temperature", "a", "temperature"), concurrency=1)
    assert [each.value for each in scores] == [None, 7, None]
    assert {each.body["temperature"] for each in service.requests} == {0}


@pytest.mark.parametrize(
    ("refusal", "expected"),
    [
        (NO_QUOTA, "quota .* is used up"),
        (error(402, "Pay first."), "quota .* is used up"),
        (NO_CREDIT, "whatever their sample.*credit balance"),
        (error(429, "Spend limit.", headers={"x-should-retry": "false"}), "whatever their sample"),
    ],
)
def test_what_will_never_pass_is_an_error_at_once_whatever_on_error_says(refusal, expected):
    with Service(lambda body: refusal) as service, pytest.raises(RunError, match=expected):
        ask(service, on_error=0, concurrency=1)
    assert len(service.requests) <= 2


def test_a_reward_server_that_starts_to_reject_what_it_took_before_is_an_error():
    with RewardServer() as server, rewarder("http", url=f"{server.url}/score", on_error=0) as it:
        it.score(FOUR)
        server.down = 400
        with pytest.raises(RunError, match="whatever their sample"):
            it.score(FOUR)


def test_a_few_400s_in_a_row_from_a_service_that_has_been_working_fail_one_sample():
    with Service(faults=[None, 400, 400, 400]) as service:
        scores = ask(service, concurrency=1, on_error="drop")
    assert [each.value for each in scores] == [7, None, 7, 7]


def test_a_reward_server_that_never_took_a_row_is_an_error_but_not_while_one_may_yet_pass():
    batch, settings = samples(*"xxxxxxxxx", "slow"), {"on_error": 0, "protocol": "openrlhf"}
    with RewardServer(
        edit=lambda reply: 400 if 1 in reply["rewards"] else reply,
        latency=lambda body: 0.5 * (body["query"] == ["Q: slow"]),
    ) as server:
        settings |= {"url": f"{server.url}/get_reward", "batch_size": 1}
        assert score("http", batch, **settings)[-1].value == 4
        with pytest.raises(RunError, match="rejected 9 rows and accepted none"):
            score("http", batch[:-1], **settings)


def test_retry_after_ms_goes_before_retry_after():
    headers = {"retry-after-ms": "300", "retry-after": "86400"}
    with Service(faults=[error(429, "Slow down.", "rate_limit_error", headers)]) as service:
        assert values(ask(service, FOUR[:1])) == [7]
    first, second = service.requests
    assert second.time - first.time >= 0.3


def test_content_in_parts_is_read_without_its_thinking():
    def parts(verdict):
        texts = [{"type": "text", "text": text} for text in ("Fine.\n" + verdict[:9], verdict[9:])]
        return {"content": [*texts, {"type": "thinking", "thinking": [], "text": "Or 2?"}]}

    with Service(message=parts) as service:
        assert values(ask(service)) == [7] * 4


@pytest.mark.parametrize(
    ("finish", "message", "expected"),
    [
        ("stop", {"content": None, "refusal": "I cannot."}, "refused: 'I cannot.'"),
        ("stop", {"content": [{"type": "refusal", "refusal": "No."}]}, "refused: 'No.'"),
        ("content_filter", {}, "content filter"),
    ],
)
def test_a_refusal_is_a_failure_of_its_sample_that_says_so(finish, message, expected):
    with Service(finish=finish, message=lambda verdict: message) as service:
        assert expected in ask(service, FOUR[:1])[0].error


@pytest.mark.parametrize("route", ["", "/chat/completions"])
def test_azure_gets_the_path_and_the_key_that_its_own_client_sends(route, monkeypatch):
    monkeypatch.setenv("AZURE_KEY", "k-123")
    with Service() as service:
        url = f"{service.url}/openai/deployments/m{route}?api-version=2024-10-21"
        settings = {"base_url": url, "api_key_env": "AZURE_KEY"}
        ask(service, FOUR[:1], **settings, api_key_header="api-key")
        theirs = {"azure_endpoint": service.url, "api_version": "2024-10-21", "api_key": "k-123"}
        with openai.AzureOpenAI(**theirs) as client:
            client.chat.completions.create(**service.requests[0].body)
        service.down = 401
        with pytest.raises(RunError, match="set api_key_header to api-key"):
            ask(service, **settings)
    ours, theirs = service.requests[:2]
    assert (ours.path, ours.headers["api-key"]) == (theirs.path, theirs.headers["api-key"])
    assert "Authorization" not in ours.headers


@pytest.mark.parametrize("fault", [400, 401, 404, 503, "hangup", b'{"/t0p-s3cret/": 1}'])
def test_an_address_from_the_environment_is_named_by_its_variable(fault, caplog):
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.DEBUG, "httpx")
    with Service() as service:
        service.down = fault
        url = FromEnvironment.of(f"{service.url}/t0p-s3cret/v1?sig=my%20s3cret", "${oc.env:HOOK}")
        with pytest.raises(RunError, match=r"\$\{oc.env:HOOK}/chat/completions") as caught:
            ask(service, base_url=url, wait_for_server=0.05)
    assert service.requests[0].path == "/t0p-s3cret/v1/chat/completions?sig=my%20s3cret"
    assert "s3cret" not in str(caught.value) + caplog.text


def test_a_run_whose_quota_ends_saves_and_stops_and_no_file_holds_its_secret(tmp_path, monkeypatch):
    judge = {"kind": "judge", "base_url": "${oc.env:HOOK}", "model": "m", "on_error": "drop"}
    run = InProcess(tiny_settings(tmp_path, rewards={"judge": judge}))
    with Service(faults=[400, *[None] * 8]) as service:
        service.faults.extend([(*NO_QUOTA[:2], NO_QUOTA[2] | {"path": "/t0p-s3cret"})] * 4)
        monkeypatch.setenv("HOOK", f"{service.url}/t0p-s3cret")
        run.finish(status=1)
    assert "the quota at ${oc.env:HOOK}/chat/completions is used up" in run.output
    assert (run.saved(), run.column("reward/judge/failures")) == ([2], [1, 0])
    write_report([run.dir], None)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in files if b"s3cret" in path.read_bytes()] == []
