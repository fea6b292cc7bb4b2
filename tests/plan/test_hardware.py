import pytest

from actors.errors import InputError
from orchestrator.cluster import survey
from orchestrator.plan.hardware import parse_cluster


@pytest.mark.parametrize(
    ("text", "nodes", "gpus", "gib", "kind"),
    [
        ("2x8xH100", 2, 8, 79.6, "H100"),
        ("8xh100", 1, 8, 79.6, "H100"),
        (" 2 X 8 × H100 80GB", 2, 8, 79.6, "H100"),
        ("8x H100 SXM", 1, 8, 79.6, "H100"),
        ("8xA100-SXM4-40GB", 1, 8, 40.0, "A100"),
        ("H200", 1, 1, 140.4, "H200"),
        ("4*a10g", 1, 4, 22.5, "A10G"),
        ("1x2xL4", 1, 2, 22.5, "L4"),
        ("1x2xL40s", 1, 2, 45.0, "L40S"),
        ("8xA100-40G", 1, 8, 40.0, "A100"),
        ("8xa100_80gb", 1, 8, 80.0, "A100"),
        ("8xB200", 1, 8, 179.1, "B200"),
        ("1x1x24GB", 1, 1, 22.4, None),
        ("2x47.5 GiB", 1, 2, 47.5, None),
        ("4xT4-16GB", 1, 4, 14.9, "T4"),
    ],
)
def test_a_cluster_is_read_as_people_type_it(text, nodes, gpus, gib, kind):
    found = parse_cluster(text)
    assert [node.free["GPU"] for node in found] == [gpus] * nodes
    assert round(found[0].gpu_memory / 2**30, 1) == gib
    assert found[0].labels.get("ray.io/accelerator-type") == kind


@pytest.mark.parametrize(
    "text",
    [
        *("", "8", "2x8", "2x8x", "8xA100", "8xV100", "0x8xH100", "-1x8xH100", "1.5xH100"),
        *("2x2x2xH100", "1x1x0GB", "1x1x24", "1x1x24MB", "99999x8xH100", "8xH100\n8xL4"),
    ],
)
def test_any_other_text_is_refused_with_the_form_and_the_kinds(text):
    with pytest.raises(InputError, match=r"as in 2x8xH100.*A100-40GB.*A100-80GB.*such as 24GB"):
        parse_cluster(text)


def test_a_hosts_memory_is_read_as_people_type_it():
    sizes = {"2TB": 2e12, " 1.5 tib": 1.5 * 2**40, "512G": 512e9, "512Gi": 2**39}
    assert {text: parse_cluster("H100", text)[0].free["memory"] for text in sizes} == sizes
    for text in ("", "512", "0GB", "-1TB", "2 PB"):
        with pytest.raises(InputError, match=r"--host-memory: .* such as 512GiB or 2TB"):
            parse_cluster("H100", text)


@pytest.mark.parametrize(
    ("script", "mib"), [("echo 81559; echo 40960", 40960), ("echo [N/A]", 0), ("exit 9", 0)]
)
def test_a_node_has_the_size_of_its_smallest_gpu_or_none(script, mib, tmp_path, monkeypatch):
    (tool := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert survey._smallest_gpu() == mib * 2**20
