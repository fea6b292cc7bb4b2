"""What travels with a job: its config, and the small local files that the config names."""

import io
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from actors.config import TextConfig
from actors.rewards.rules import imports
from actors.settings import FromEnvironment
from orchestrator.config.files import locate, rewrite_files
from orchestrator.config.loader import dump
from orchestrator.config.schema import JobConfig

CONFIG = "job.yaml"
LIMIT_MIB = 64
"""For all files together. Ray's dashboard takes at most 100, and keeps them in memory."""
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
        if module := re.fullmatch(r"(\w+)[\w.]*:[\w.]+", setting):
            here = Path.cwd()
            self._add(
                setting, imports.sources(imports.module(here, module[1]), [here]), here, Path()
            )
        if (found := locate(setting, [Path()])) is None:
            return setting
        path = found.resolve() if found.is_dir() else found.absolute()
        if path.suffix == ".py":
            path = path.resolve()  # A rule imports the neighbours of the real file.
            root = imports.root_of(path)
            members = imports.sources([path], [path.parent, root])
        else:
            root, members = path.parent, _contents(path)
        # Neighbours stay neighbours, and equal names from different folders stay apart.
        folder = self._folders.setdefault(root, Path("files", str(len(self._folders))))
        fits = self._add(str(path), members, root, folder)
        return str(folder / path.relative_to(root) if fits else path)

    def _add(self, what: str, members: set[Path], root: Path, folder: Path) -> bool:
        inside = sorted(path for path in members if path.is_relative_to(root))
        taken = self.taken | {folder / path.relative_to(root): path for path in inside}
        if sum(path.stat().st_size for path in taken.values()) > LIMIT_MIB * 2**20:
            self.notes.append(f"{what} stays here, as a job carries only {LIMIT_MIB} MiB. {_SEEN}")
            return False
        self.taken = taken
        return True


def _contents(path: Path) -> set[Path]:
    """The file itself, or a folder's files but for the hidden ones."""
    if not path.is_dir():
        return {path} if path.is_file() else set()
    return {
        file
        for file in path.rglob("*")
        if file.is_file() and not any(part[0] == "." for part in file.relative_to(path).parts)
    }


def _anchor(config: JobConfig) -> Iterator[str]:
    """A job starts in a temporary folder, where a relative path would mean something else."""
    if not isinstance(config.run.dir, FromEnvironment) and not Path(config.run.dir).is_absolute():
        config.run.dir = str(Path(config.run.dir).expanduser().absolute())
        yield f"run.dir is {config.run.dir}. {_SEEN}"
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
