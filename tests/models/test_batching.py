import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from actors.config import FrozenConfig
from actors.models.batching import micro_batches
from actors.models.layout import Packing
from actors.models.loading import load_language_model
from tests.models.plain import tokens
from tests.tiny import tiny_model

SHAPES = st.lists(st.tuples(st.integers(1, 6), st.integers(0, 30)), max_size=20)


@given(SHAPES, st.integers(1, 90), st.booleans())
def test_micro_batches_keep_the_budget_and_use_each_sequence_once(shapes, budget, share):
    sequences = [tokens([prompt] * prompt, [9] * length) for prompt, length in shapes]
    batches = micro_batches(sequences, budget, share)
    assert sorted(index for batch in batches for index in batch) == list(range(len(shapes)))
    for batch in batches:
        laid_out = Packing.of([sequences[i] for i in batch], share, torch.device("cpu")).ids
        assert len(batch) == 1 or laid_out.numel() <= budget


def test_samples_of_one_prompt_share_a_micro_batch():
    sequences = [tokens([prompt] * 3, [9, 9]) for prompt in (1, 2, 1, 2)]
    assert micro_batches(sequences, 15) == [[0, 2], [1, 3]]


def test_a_group_over_the_budget_is_cut_into_as_few_parts_as_fit():
    sequences = [tokens([1] * 10, [9] * 5) for _ in range(7)]
    assert micro_batches(sequences, 30, share_prompts=True) == [[0, 1, 2, 3], [4, 5, 6]]


def test_many_short_samples_of_a_long_prompt_are_parted_to_bound_the_copied_keys():
    sequences = [tokens([1] * 99, [9]) for _ in range(64)]
    assert [len(batch) for batch in micro_batches(sequences, 200, share_prompts=True)] == [32, 32]


@pytest.mark.parametrize(("share_prompts", "passes"), [(True, 1), (False, 16)])
def test_a_long_prompt_is_computed_once_for_sixteen_samples(share_prompts, passes):
    folder = tiny_model(max_position_embeddings=4096)
    config = FrozenConfig(model=folder, micro_batch_tokens=4096, share_prompts=share_prompts)
    model = load_language_model("reference", config, vocab_size=200)
    model.probe(model)
    widths = []
    model.backbone.embed_tokens.register_forward_hook(lambda _, x, y: widths.append(x[0].numel()))
    samples = [tokens([5, 6] * 1000, [10 + number] * 128) for number in range(16)]
    for batch in model.micro_batches(samples):
        model([samples[index] for index in batch])
    assert sum(widths) == passes * 2000 + 16 * 127
