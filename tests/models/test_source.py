import json
import subprocess
import sys

import pytest

from actors.config import ModelConfig, TextConfig
from actors.dry_load import dry_load, shape_of
from actors.errors import InputError
from actors.hub.source import ModelSource
from tests.models import plain
from tests.tiny import FAMILIES, tiny_model, tiny_tokenizer


def resolve(model, **settings):
    return ModelSource.resolve("critic", TextConfig(model=str(model), **settings))


@pytest.mark.parametrize(("magic", "kind"), [(b"GGUF", "GGUF"), (b"tjgg", "GGML")])
def test_a_llama_cpp_file_is_named_by_its_format(magic, kind, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    (folder / "weights.bin").write_bytes(magic + bytes(20))
    for given in (folder, folder / "weights.bin"):
        with pytest.raises(InputError, match=f"critic: .*{kind} format.*config.json"):
            resolve(given)


def test_a_missing_model_names_the_role(tmp_path):
    with pytest.raises(InputError, match=r"critic: .* neither a folder nor"):
        resolve(tmp_path / "absent")


def test_remote_code_needs_an_opt_in(tmp_path):
    config = {"model_type": "novel", "auto_map": {"AutoConfig": "novel.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"critic: .*trust_remote_code=true"):
        resolve(tmp_path)


def test_only_decoders_are_causal():
    assert [family for family in FAMILIES if not resolve(tiny_model(family)).causal] == ["bert"]
    assert not resolve("google-t5/t5-small").causal


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox"])
def test_parameters_are_counted_with_or_without_a_checkpoint(family, tmp_path):
    model = plain.language_model(tiny_model(family))
    model.config.save_pretrained(tmp_path)
    tiny_tokenizer("bytes").save_pretrained(tmp_path)
    for folder in (tiny_model(family), str(tmp_path)):
        shape = shape_of(dry_load("policy", ModelConfig(model=folder)))
        assert shape.parameters == model.num_parameters()


def test_the_preflight_modules_import_neither_torch_nor_transformers():
    code = "import sys, actors.dry_load; print({'torch', 'transformers'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
