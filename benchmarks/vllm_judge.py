"""The judge against vLLM's own server: `python -m benchmarks.vllm_judge`. It needs no download.

The model is tiny and random, so vLLM's structured output makes it write the verdict.
"""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from actors.errors import RunError
from actors.rewards.kinds.judge import Rubric
from actors.rollout.vllm_engine import prepare_environment
from tests.rewards.samples import sample, score
from tests.tiny import tiny_model

CONTEXT = 2048
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


@contextmanager
def vllm_server() -> Iterator[str]:
    prepare_environment()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [  # What `vllm serve` runs. That command needs a build that is named vllm.
        *(sys.executable, "-m", "vllm.entrypoints.launchers.api_server.entry", "--model"),
        tiny_model(max_position_embeddings=CONTEXT),
        *("--host", "127.0.0.1", "--port", str(port), "--served-model-name", "judge"),
        *("--chat-template", TEMPLATE, "--enforce-eager", "--dtype", "float32"),
    ]
    own = {"VLLM_API_KEY": "k-123", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ.update(own, VLLM_ENABLE_V1_MULTIPROCESSING="1")
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        try:
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.terminate()


def main() -> None:
    short, overlong = sample("42"), sample("x" * CONTEXT)
    _, tag = Rubric("it", None).render(short)
    verdict = {"structured_outputs": {"choice": [f"SCORE-{tag}: 7"]}, "max_tokens": 64}
    cases = [
        ("a verdict, from a server that is still starting", {}, "[7.0]"),
        ("a sample beyond the context fails alone", {"batch": [overlong, short]}, "400.*, 7.0]"),
        ("a reply that is cut short", {"request_args": verdict | {"max_tokens": 3}}, "cut short"),
        ("max_tokens beyond the context", {"request_args": {"max_tokens": 9999}}, ".max_tokens:"),
        ("an argument out of range", {"request_args": {"top_p": 7}}, "request_args.top_p:"),
        ("an unknown model", {"model": "other"}, "404.*Check base_url, model"),
        ("no key", {"api_key_env": None}, "401.*Set api_key_env"),
    ]
    failed = False
    with vllm_server() as url:
        usual = {"base_url": url, "model": "judge", "api_key_env": "VLLM_API_KEY"}
        for title, changes, expected in cases:
            settings = usual | {"request_args": verdict, "on_error": "drop"} | changes
            try:
                scores = score("judge", settings.pop("batch", [short]), **settings)
                found = str([each.error or each.value for each in scores])
            except RunError as error:
                found = f"the run stops: {error}"
            right = all(part in found for part in expected.split(".*"))
            failed |= not right
            print(f"{'ok' if right else 'WRONG'}: {title}\n    {found}")
    sys.exit(failed)


if __name__ == "__main__":
    main()
