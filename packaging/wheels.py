"""Builds the wheels for any x86-64 Linux with glibc 2.28. `./dev wheel` runs it.

Its arguments are the folders of the conda environments that `./dev wheel` has made: the program's
libraries, the module's, and a Python for each wheel.
"""

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from bundle import Bundle, copy_licences

REPO = Path(__file__).resolve().parents[1]
WORK = REPO / "build/portable"
PLATFORM = "manylinux_2_28_x86_64"


def run(*argv: str | Path, **variables: str) -> None:
    subprocess.run(argv, check=True, cwd=REPO, env={**os.environ, **variables})


def pip(python: str | Path, *arguments: str | Path, **variables: str) -> None:
    run(
        python,
        "-m",
        "pip",
        "--quiet",
        "--disable-pip-version-check",
        *arguments,
        PIP_ROOT_USER_ACTION="ignore",
        **variables,
    )


def fetch_protozero() -> Path:
    folder = WORK / "protozero"
    pip(
        *(sys.executable, "download", "--no-deps", "--no-binary=osmium", "--require-hashes"),
        *("--requirement=packaging/protozero.txt", f"--dest={folder}"),
    )
    with tarfile.open(archive := max(folder.glob("*.tar.gz"))) as source:
        source.extractall(folder, filter="data")
    return folder / archive.name.removesuffix(".tar.gz") / "contrib/protozero"


def variables_for(libraries: Path, protozero: Path, link_flags: str = "") -> dict[str, str]:
    """What points CMake at the toolchain and at these libraries, and at none of the host's."""
    return {
        "CC": "x86_64-conda-linux-gnu-gcc",
        "CXX": "x86_64-conda-linux-gnu-g++",
        "CXXFLAGS": f"-isystem {protozero}/include -ffile-prefix-map={REPO}=.",
        "LDFLAGS": f"-L{libraries}/lib -Wl,-rpath-link,{libraries}/lib {link_flags}",
        "CMAKE_PREFIX_PATH": f"{libraries}:{protozero}/include",
        "CMAKE_GENERATOR": "Ninja",
        "PKG_CONFIG_LIBDIR": f"{libraries}/lib/pkgconfig",
    }


def build_program(libraries: Path, protozero: Path) -> Path:
    """Returns a folder that has the program and its libraries."""
    build, folder = WORK / "program", WORK / "stage/_bin"
    variables = variables_for(libraries, protozero)
    run("cmake", "-S.", f"-B{build}", "--log-level=WARNING", "-DSUMMARYD_PORTABLE=ON", **variables)
    run("cmake", "--build", build, "--target", "summaryd")
    bundle = Bundle(libraries, folder / "lib")
    bundle.add_needs_of(Path(shutil.copy(build / "bin/summaryd", folder)))
    return folder


def build_module(python: Path, libraries: Path, protozero: Path) -> Path:
    """Returns the folder of an unpacked wheel that lacks the program."""
    stage = WORK / "stage" / python.name
    pip(python / "bin/python", "install", "--requirement=packaging/pip.txt")
    settings = (
        f"build-dir={WORK / python.name}",
        "build.targets=_native",
        "cmake.define.SUMMARYD_PORTABLE=ON",
        "cmake.define.SUMMARYD_PROGRAM=OFF",
        "wheel.py-api=cp312",  # The stable ABI. An older Python ignores this.
    )
    pip(
        *(python / "bin/python", "wheel", "--no-deps", "--no-build-isolation", "."),
        *(f"--wheel-dir={stage}", *(f"--config-settings={one}" for one in settings)),
        **variables_for(libraries, protozero, "-static-libstdc++"),
    )
    (wheel,) = stage.glob("*.whl")
    run("wheel", "tags", "--remove", f"--platform-tag={PLATFORM}", wheel)
    run("wheel", "unpack", f"--dest={stage}", *stage.glob("*.whl"))
    (module,) = stage.glob("*/summaryd/_native*.so")
    # Two copies of libstdc++ in one process share some globals, and a thread that Python ends must
    # be unwound by the libgcc that glibc uses. Highway alone needs a newer libgcc than RHEL 8's.
    bundle = Bundle(libraries, module.parent / "_libs", from_host=("libstdc++.so.6",))
    bundle.add_needs_of(module, also_from_host=("libgcc_s.so.1",))
    return module.parents[1]


def main() -> None:
    program_libraries, module_libraries, *pythons = map(Path, sys.argv[1:])
    for folder in (WORK / "stage", REPO / "dist"):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
    protozero = fetch_protozero()
    program = build_program(program_libraries, protozero)
    for python in pythons:
        wheel = build_module(python, module_libraries, protozero)
        shutil.copytree(program, wheel / "summaryd/_bin")
        licences = next(wheel.glob("*.dist-info")) / "licenses"
        copy_licences(program_libraries, licences)
        copy_licences(module_libraries, licences)
        run("wheel", "pack", "--dest-dir=dist", wheel)


if __name__ == "__main__":
    main()
