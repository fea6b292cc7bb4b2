import io
import json

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from orchestrator.rewarding.score import score_file
from tests.rewards.samples import config, problems, rewarder, sample, score, values
from tests.tiny import tiny_model

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
PAIRS = [("The film was", " a delight."), ("I think", " it is dull, long and very badly acted")]


def logits_alone(folder, *texts):
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    with torch.no_grad():
        return model(**AutoTokenizer.from_pretrained(folder)(*texts, return_tensors="pt")).logits[0]


def test_parley_score_equals_calling_the_classifier_directly(tmp_path):
    rows = [json.dumps({"prompt": prompt, "response": response}) for prompt, response in PAIRS]
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    out = io.StringIO()
    configs = {"liked": config("model", model=SST2, label="POSITIVE")}
    score_file(configs, f"{tmp_path}/rows.jsonl", out)
    expected = [logits_alone(SST2, "".join(pair)).softmax(-1)[1].item() for pair in PAIRS]
    found = [json.loads(line)["reward"] for line in out.getvalue().splitlines()]
    assert found == pytest.approx(expected, abs=1e-5)


def test_a_one_output_model_scores_with_its_logit_at_any_micro_batch_size():
    folder = tiny_model("llama", labels=1)
    expected = [logits_alone(folder, "".join(pair) + "!").item() for pair in PAIRS]
    batch = [sample(response, prompt) for prompt, response in PAIRS]
    with rewarder("model", model=folder, terminator="!") as it:
        assert values(it.score(batch)) == pytest.approx(expected, abs=1e-5)
        it.config.micro_batch_tokens = 1
        assert values(it.score(batch)) == pytest.approx(expected, abs=1e-5)
        assert it.score([]) == []


def test_a_long_prompt_is_cut_and_counted_and_the_answers_still_differ():
    batch = [sample(response, prompt="p" * 20) for response in ("yes", "r" * 20, "no")]
    yes, too_long, no = score("model", batch, model=tiny_model("llama", labels=1), max_length=16)
    assert abs(yes.value - no.value) > 1e-4
    assert yes.counts["bridge/cut"] == no.counts["bridge/cut"] == 1
    assert (too_long.value, too_long.overflow) == (None, True)


def test_the_check_refuses_a_model_without_a_head_or_a_label():
    assert problems("model", model=tiny_model("llama", labels=1)) == ""
    assert "random" in problems("model", model=tiny_model("llama"))
    assert "NEGATIVE, POSITIVE" in problems("model", model=SST2)


def test_a_cross_encoder_gives_the_scores_that_it_gives_alone():
    pairs = [("Where is Berlin?", "Berlin is in Germany."), ("Who wrote Emma, and when?", "Cats.")]
    expected = [logits_alone(CROSS_ENCODER, *pair).item() for pair in pairs]
    batch = [sample(response, prompt) for prompt, response in pairs]
    batch.append(sample(pairs[0][1], [{"role": "user", "content": pairs[0][0]}]))
    found = values(score("model", batch, model=CROSS_ENCODER, pair=True))
    assert found == pytest.approx([*expected, expected[0]], abs=1e-4)


def test_a_pair_loses_only_the_start_of_its_prompt_and_its_text_stays_text():
    folder = tiny_model("bert", "wordpiece", labels=1)
    batch = [sample(response, "a b c d e f g h") for response in ("x y", "[SEP]", "x " * 8)]
    cut, spelled, too_long = score("model", batch, model=folder, pair=True, max_length=10)
    expected = [logits_alone(folder, *pair) for pair in (("d e f g h", "x y"), ("g h", "[ sep ]"))]
    assert values([cut, spelled]) == pytest.approx(torch.cat(expected).tolist(), abs=1e-5)
    assert (cut.counts["bridge/cut"], too_long.overflow) == (1, True)
    assert "template: with pair" in problems("model", model=folder, pair=True, template="{{ 1 }}")
