"""Copies the libraries that a binary needs into a wheel, with their licences."""

import json
import shutil
import subprocess
from pathlib import Path


def _patchelf(*arguments: str | Path) -> str:
    return subprocess.check_output(["patchelf", *arguments], text=True)


class Bundle:
    """A folder of libraries from one conda environment.

    Each gets a name of its own, so that neither a framework's copy nor LD_LIBRARY_PATH can take its
    place. A library that the environment lacks is part of glibc.
    """

    def __init__(self, environment: Path, folder: Path, from_host: tuple[str, ...] = ()) -> None:
        self._environment, self._folder, self._from_host = environment, folder, from_host
        folder.mkdir(parents=True)

    def add_needs_of(self, binary: Path, also_from_host: tuple[str, ...] = ()) -> None:
        subprocess.run(["x86_64-conda-linux-gnu-strip", "--strip-unneeded", binary], check=True)
        for name in _patchelf("--print-needed", binary).split():
            source = self._environment / "lib" / name
            if source.exists() and name not in (*self._from_host, *also_from_host):
                _patchelf("--replace-needed", name, self._copy(source).name, binary)
        # With a RUNPATH the loader would pass over Python's own RPATH. Under conda it would then
        # load the system's libstdc++, which is too old for conda's PyTorch.
        _patchelf(
            "--force-rpath",
            "--set-rpath",
            f"$ORIGIN/{self._folder.relative_to(binary.parent)}",
            binary,
        )

    def _copy(self, source: Path) -> Path:
        copy = self._folder / f"summaryd-{source.name}"
        if not copy.exists():
            # OpenSSL and Kerberos would read settings and plugins from the builder's folder, which
            # on the user's host might belong to anyone.
            prefix = bytes(self._environment)
            harmless = b"/nonexistent".ljust(len(prefix), b"/")[: len(prefix)]
            copy.write_bytes(source.read_bytes().replace(prefix, harmless))
            self.add_needs_of(copy)
            _patchelf("--set-soname", copy.name, copy)
        return copy


def copy_licences(environment: Path, folder: Path) -> None:
    """Copies those of every package, since headers and static libraries end up in the wheel too."""
    for record in environment.glob("conda-meta/*.json"):
        package = json.loads(record.read_text())
        licences = Path(package["extracted_package_dir"]) / "info/licenses"
        if licences.is_dir():
            shutil.copytree(licences, folder / package["name"], dirs_exist_ok=True)
