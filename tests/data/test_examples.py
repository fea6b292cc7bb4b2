from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from actors.errors import InputError
from orchestrator.config.data import DataConfig
from orchestrator.data import load_prompts


@pytest.fixture
def letters(jsonl):
    return lambda text: jsonl([{"prompt": letter} for letter in text], f"{text}.jsonl")


def spell(rows):
    return "".join(row.prompt for row in rows)


def draw(examples, steps, size, seed=0, shuffle=True):
    return "".join(spell(examples.batch(step, size, seed, shuffle)) for step in steps)


def test_unweighted_sources_are_read_in_order_and_wrap_round(letters):
    examples = load_prompts([letters("abc"), letters("de")])
    assert draw(examples, [1, 2, 3], 4, shuffle=False) == "abcdeabcdeab"


def test_each_epoch_holds_every_row_once_in_a_new_order(letters):
    drawn = draw(load_prompts(letters("abcdefghij")), range(1, 6), 4)
    assert sorted(drawn[:10]) == sorted(drawn[10:]) == list("abcdefghij")
    assert drawn[:10] != drawn[10:]


def test_a_batch_depends_only_on_its_step_and_seed(letters):
    path = letters("abcdefghij")
    whole = draw(load_prompts(path), [1, 2, 3, 4], 3)
    assert draw(load_prompts(path), [3, 4], 3) == whole[6:]
    assert draw(load_prompts(path), [1, 2, 3, 4], 3, seed=1) != whole
    assert sorted(draw(load_prompts(path), [10**15], 10)) == list("abcdefghij")


def test_a_cursor_and_not_the_step_says_where_a_batch_begins(letters):
    examples = load_prompts(letters("abcdefg"))
    found = [spell(examples.batch(9, 3, 0, False, cursor)) for cursor in (0, 5, 15)]
    assert found == ["abc", "fga", "bcd"]


def test_a_change_of_batch_size_neither_skips_nor_repeats_a_row(letters):
    examples = load_prompts(letters("abcdefghij"))
    drawn = draw(examples, [1, 2], 2) + spell(examples.batch(3, 6, 0, True, cursor=4))
    assert sorted(drawn) == list("abcdefghij")
    assert drawn == draw(examples, range(1, 6), 2)


def test_each_weighted_source_goes_on_from_its_own_place_at_a_cursor(letters):
    # Three of the first four rows were capitals, and so are six of the next eight.
    mix = load_prompts([{"path": letters("ABCDE"), "weight": 3}, letters("abcd")])
    assert spell(mix.batch(2, 8, 0, False, cursor=4)) == "DEABCDbc"
    assert sorted(spell(mix.batch(2, 8, 0, True, cursor=4))) == sorted(draw(mix, [2, 3], 4))


def test_weights_set_each_batchs_shares_whatever_the_sizes(letters):
    mix = load_prompts([{"path": letters("AB"), "weight": 3}, letters("abcdefgh")])
    for step in range(1, 5):
        assert sum(map(str.isupper, draw(mix, [step], 8))) == 6
    assert Counter(draw(mix, range(1, 5), 8)) == Counter("AB" * 12 + "abcdefgh")


@given(st.lists(st.floats(0.01, 100), min_size=3, max_size=3), st.integers(1, 7))
def test_any_mix_fills_its_batches_and_keeps_to_its_weights(letters, weights, size):
    sources = [{"path": letters(n), "weight": w} for n, w in zip("abc", weights, strict=True)]
    drawn = draw(load_prompts(sources), range(1, 21), size)
    assert len(drawn) == 20 * size
    for name, weight in zip("abc", weights, strict=True):
        assert drawn.count(name) == pytest.approx(len(drawn) * weight / sum(weights), abs=1)


def test_removed_rows_are_never_drawn_and_positions_count_what_is_left(letters):
    mix = load_prompts([{"path": letters("ab"), "weight": 9}, letters("cdef")])
    left = mix.without([0, 3]).without(iter([0]))
    assert (len(left), spell(left), spell(mix)) == (3, "cef", "abcdef")
    assert sorted(draw(left, [1], 6)) == list("cceeff")
    with pytest.raises(InputError, match=r"data\.train: no rows are left"):
        left.without(range(3)).batch(1, 1, 0, True)


@pytest.mark.parametrize(("share", "count"), [(0.3, 3), (0.001, 1), (0, 0)])
def test_a_split_holds_out_its_share_and_loses_nothing(letters, share, count):
    examples = load_prompts(letters("abcdefghij"))
    rest, held_out = examples.split(share, seed=0)
    assert len(held_out) == count
    assert sorted(spell(rest) + spell(held_out)) == list("abcdefghij")
    assert spell(examples.split(share, seed=0)[1]) == spell(held_out)


def test_the_digest_follows_content_and_not_the_file(letters, tmp_path):
    (tmp_path / "other.txt").write_text("a\n\nb\n")
    examples = load_prompts(letters("ab"))
    assert examples.digest() == load_prompts(tmp_path / "other.txt").digest()
    weighted = load_prompts([{"path": letters("a"), "weight": 2}, letters("b")])
    changed = [examples, examples.without([0]), load_prompts(letters("ba")), weighted]
    assert len({other.digest() for other in changed}) == 4


@pytest.mark.parametrize(
    ("train", "problem"),
    [
        ([], "train: the list is empty"),
        (3, "train: needs a path"),
        (["a.txt", {"weight": 1}], "train[1]: needs a path"),
        ([{"path": "a.txt", "wieght": 1}], "train[0]: has no setting 'wieght'"),
        ([{"path": "a.txt", "weight": 0}], "train[0].weight: needs a number above 0"),
    ],
)
def test_a_malformed_source_is_a_config_problem(train, problem):
    (found,) = DataConfig(train=train).problems()
    assert found.startswith(problem)


def test_a_batch_may_span_the_whole_of_a_large_file(jsonl):
    prompts = [str(number) for number in range(9000)]
    batch = load_prompts(jsonl(prompts)).batch(1, 9000, seed=0, shuffle=True)
    assert sorted((row.prompt for row in batch), key=int) == prompts
    assert all(row.name == f"prompts.jsonl row {int(row.prompt) + 1}" for row in batch)
