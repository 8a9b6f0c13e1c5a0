"""Each C++ folder includes only the folders that its library is declared to use."""

import re

from support.sandbox import REPO

FOLDER = r"(?:runtime|summaryd)/\w+"


def libraries():
    """The arguments of each add_folder_library, by folder and in the order of their calls."""
    text = "".join((REPO / top / "CMakeLists.txt").read_text() for top in ("runtime", "summaryd"))
    return dict(re.findall(rf"add_folder_library\(({FOLDER})(.*?)\)\n", text, re.DOTALL))


def includes(folder):
    files = [*(REPO / folder).glob("*.h"), *(REPO / folder).glob("*.cc")]
    return {
        name for file in files for name in re.findall(r'#include [<"](.*)[>"]', file.read_text())
    }


def test_a_folder_includes_what_it_declares_and_only_earlier_folders():
    earlier = set()
    for folder, arguments in libraries().items():
        included = {name.rpartition("/")[0] for name in includes(folder)} & libraries().keys()
        assert included - {folder} == set(re.findall(FOLDER, arguments)), folder
        assert included - {folder} <= earlier, folder
        earlier.add(folder)
    assert len(earlier) > 15


def test_only_the_shipper_and_the_server_use_grpc():
    including = {f for f in libraries() if any("grpc" in name for name in includes(f))}
    linking = {f for f, arguments in libraries().items() if "grpc" in arguments.lower()}
    assert including == linking == {"summaryd/shipper", "summaryd/server"}


def test_no_code_of_a_training_process_uses_libprotobuf():
    for folder in (REPO / "runtime").iterdir():
        assert not [
            name for name in includes(folder) if re.search(r"\.pb\.h|google/protobuf", name)
        ]
