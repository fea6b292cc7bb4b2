"""What travels with a job: its config, and the small local files that the config names."""

import io
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from actors.config import TextConfig
from actors.settings import FromEnvironment
from orchestrator.config.bundles import LIMIT_MIB, Sources, file_sources, module_sources
from orchestrator.config.files import locate, rewrite_files
from orchestrator.config.loader import dump
from orchestrator.config.schema import JobConfig

CONFIG = "job.yaml"
_SEEN = "Every node must see that path"


@dataclass(frozen=True)
class Parcel:
    archive: bytes
    """A zip file."""
    notes: list[str]


def pack(config: JobConfig) -> Parcel:
    """Changes the config's paths into those that the job will see."""
    files = _Files()
    rewrite_files(config, files.take)
    notes = [*_anchor(config), *files.notes]
    if config.run.address:
        config.run.address = None
        notes.append("run.address is ignored: a job runs on the cluster that it is submitted to")
    text = dump(config)
    if variables := _variables(config, text):
        notes.append(f"Secrets do not travel with a job. The nodes need {', '.join(variables)}")
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as zipped:
        zipped.writestr(CONFIG, text)
        for name, path in files.taken.items():
            zipped.write(path, name)
    return Parcel(archive.getvalue(), list(dict.fromkeys(notes)))


class _Files:
    def __init__(self) -> None:
        self.taken: dict[Path, Path] = {}
        """From the name in the archive to the local file."""
        self.notes: list[str] = []
        self._folders: dict[Path, Path] = {}

    def take(self, setting: str) -> str:
        """What the job should read in place of `setting`, which may be no path at all."""
        if isinstance(setting, FromEnvironment):
            return setting  # The nodes' own environment decides.
        if module := module_sources(setting):
            self._add(setting, module, Path())
        if (sources := file_sources(setting)) is None:
            return setting
        path, root, _ = sources
        # Neighbours stay neighbours, and equal names from different folders stay apart.
        folder = self._folders.setdefault(root, Path("files", str(len(self._folders))))
        fits = self._add(str(path), sources, folder)
        return str(folder / path.relative_to(root) if fits else path)

    def _add(self, what: str, sources: Sources, folder: Path) -> bool:
        taken = self.taken | {folder / p.relative_to(sources.root): p for p in sources.members}
        if sum(path.stat().st_size for path in taken.values()) > LIMIT_MIB * 2**20:
            self.notes.append(f"{what} stays here, as a job carries only {LIMIT_MIB} MiB. {_SEEN}")
            return False
        self.taken = taken
        return True


def _anchor(config: JobConfig) -> Iterator[str]:
    """A job starts in a temporary folder, where a relative path would mean something else."""
    if not isinstance(config.run.dir, FromEnvironment) and not Path(config.run.dir).is_absolute():
        config.run.dir = str(Path(config.run.dir).expanduser().absolute())
        where = ", on the head node" if config.checkpoint.uri else f". {_SEEN}"
        yield f"run.dir is {config.run.dir}{where}"
    for section in (config, *vars(config).values(), *config.roles().values()):
        if not isinstance(section, TextConfig) or isinstance(section.model, FromEnvironment):
            continue
        if folder := locate(section.model, [Path()]):
            section.model = str(folder.absolute())
            yield f"The model {section.model} stays here. {_SEEN}"


def _variables(config: JobConfig, text: str) -> list[str]:
    names = set(re.findall(r"(?<!\\)\$\{oc\.env:\s*(\w+)", text))
    for role in config.roles().values():
        names.update(getattr(role, "secret_variables", list)())
    return sorted(names)
