from typing import Any

VERSION: str

class Writer:
    def __init__(
        self,
        log_dir: bytes,
        comment: bytes,
        address: bytes,
        run: bytes,
        rank: int | None,
        purge_step: int | None,
        filename_suffix: bytes,
        program: bytes,
    ) -> None: ...
    def add_scalar(
        self,
        tag: str,
        scalar_value: Any,
        global_step: Any = None,
        walltime: float | None = None,
        new_style: bool = False,
        double_precision: bool = False,
    ) -> None: ...
    def _add_histogram(
        self,
        tag: str,
        values: object,
        step: object,
        walltime: object,
        edges: list[float],
        equal_count: int,
        max_bins: int,
    ) -> None: ...
    def _add_image(
        self, tag: str, pixels: object, step: object, walltime: object, format: str
    ) -> None: ...
    def _add_text(self, tag: str, text: bytes, step: object, walltime: object) -> None: ...
    def _flush(self, timeout_seconds: float, /) -> bool: ...
    def _close(self) -> None: ...
    def _log_dir(self) -> bytes: ...

def excuse_ending() -> None: ...
def fail(type: bytes, message: bytes, source: bytes, /) -> None: ...
def finish() -> None: ...
