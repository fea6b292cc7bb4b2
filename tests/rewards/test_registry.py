import pytest
from omegaconf import OmegaConf

from actors.errors import InputError
from actors.rewards import rewarder_class
from tests.rewards.samples import python, samples, score, values

PLUGIN = """
from dataclasses import dataclass

from parley import Rewarder, RewarderConfig, Score


@dataclass(kw_only=True)
class LetterConfig(RewarderConfig):
    letter: str = "e"


class Letters(Rewarder):
    Config = LetterConfig

    def score(self, transcripts):
        return [Score(each.text.count(self.config.letter)) for each in transcripts]
"""


@pytest.fixture
def _installed(tmp_path, monkeypatch):
    """A package laid out as pip leaves it."""
    (tmp_path / "letters.py").write_text(PLUGIN)
    info = tmp_path / "letters-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: letters\nVersion: 1.0\n")
    points = ["letters = letters:Letters", "broken = letters:Gone", "odd = letters:Score"]
    (info / "entry_points.txt").write_text("\n".join(["[parley.rewarders]", *points]))
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.usefixtures("_installed")
def test_another_package_adds_a_kind_through_an_entry_point():
    assert values(score("letters", samples("banana", "x"), letter="a")) == [3, 0]


@pytest.mark.usefixtures("_installed")
@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("broken", "letters:Gone, which failed to import"),
        ("odd", "must be a subclass"),
        ("jugde", "Did you mean 'judge'"),
        ("leters", "Did you mean 'letters'"),
    ],
)
def test_a_kind_that_cannot_be_used_is_explained(kind, expected):
    with pytest.raises(InputError, match=expected):
        rewarder_class(kind)


@pytest.mark.parametrize("kind", ["model", "rule", "http", "judge"])
@pytest.mark.parametrize("on_error", ["drop", 0, -1.5])
def test_on_error_takes_a_word_or_a_number_from_a_config_file(kind, on_error):
    merged = OmegaConf.merge(rewarder_class(kind).Config, {"on_error": on_error})
    assert (merged.kind, merged.on_error) == (kind, on_error)


def test_no_kind_imports_a_heavy_library_until_it_needs_it():
    code = """if True:
        import sys
        from actors.rewards import rewarder_class
        for kind in ("model", "rule", "http", "judge"):
            rewarder_class(kind)
        print(sorted({"torch", "transformers", "math_verify", "ray"} & set(sys.modules)))
    """
    with python(code) as process:
        assert process.stdout.read() == "[]\n"
