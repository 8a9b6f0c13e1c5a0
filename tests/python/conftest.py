import pytest

import summaryd


@pytest.fixture
def writer(box, monkeypatch):
    """A writer in this process, for the folder `writer.log_dir`."""
    monkeypatch.setenv("SUMMARYD_SPOOL", str(box.spool))
    for name in ("SUMMARYD_ADDRESS", "SUMMARYD_CONFIG", "SUMMARYD_RUN", "SUMMARYD_WEBHOOK", "RANK"):
        monkeypatch.delenv(name, raising=False)
    with summaryd.SummaryWriter(box.path / "run") as opened:
        yield opened


@pytest.fixture
def device(monkeypatch):
    from support.device import Device

    simulated = Device()
    monkeypatch.setattr("torch.cpu.Event", simulated.Event)
    return simulated
