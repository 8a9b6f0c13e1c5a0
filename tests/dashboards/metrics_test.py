"""The daemon's metrics, with Debian's Prometheus."""

import json
import re
import subprocess
import urllib.parse
import urllib.request

import pytest

from support.sandbox import REPO, Child
from support.waiting import wait_for

GRAFANA = REPO / "dashboards/grafana"
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def get(url):
    with _OPENER.open(url) as reply:
        return reply.read().decode()


def serve(box, *flags):
    daemon = box.serve("--metrics", f"{box.host}:0", *flags)
    return daemon.read_line().split()[-1]


def series(url):
    pairs = (line.rsplit(" ", 1) for line in get(url).splitlines() if line.startswith("summaryd_"))
    return {name: float(value) for name, value in pairs}


def test_prometheus_scrapes_the_daemon_and_every_panel_has_data(box, webhook):
    url = serve(box, "--webhook", webhook.url)
    subprocess.run(["promtool", "check", "metrics"], input=get(url), text=True, check=True)
    target = {"job_name": "summaryd", "static_configs": [{"targets": [url.split("/")[2]]}]}
    settings = {"global": {"scrape_interval": "200ms"}, "rule_files": [str(GRAFANA / "rules.yml")]}
    (box.path / "prometheus.yml").write_text(json.dumps({**settings, "scrape_configs": [target]}))
    address = f"{box.host}:9090"
    flags = (
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=tsdb",
        f"--web.listen-address={address}",
    )
    Child(box, ["prometheus", *flags]).wait_for_stderr("ready to receive")

    def query(expression):
        answer = json.loads(
            get(f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}")
        )
        return [float(result["value"][1]) for result in answer["data"]["result"]]

    wait_for(lambda: query("summaryd_records_written_total") == [0])
    trainer = box.trainer()
    trainer.log(range(100))
    trainer.do("w.add_scalar('loss', nan, 100)")
    wait_for(lambda: query("summaryd_notifications_delivered_total") == [1])
    wait_for(lambda: query("summaryd_records_written_total") == [101])
    assert query("summaryd_open_streams") == [1]
    assert query('summaryd_incidents_total{reason="nonfinite",severity="critical"}') == [1]

    dashboard = json.loads((GRAFANA / "dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    for expression in queries:
        filled = re.sub(r"\$__\w+", "5m", expression).replace("$instance", ".*")
        assert query(filled), expression
    used = set(
        re.findall(r"summaryd_\w+", json.dumps(dashboard) + (GRAFANA / "rules.yml").read_text())
    )
    assert used == {name.partition("{")[0] for name in series(url)}


def test_faults_are_counted_and_no_client_adds_a_series(box, webhook):
    webhook.refusals += [400]
    url = serve(box, "--webhook", webhook.url)
    before = series(url)
    (box.logdir / "blocked").write_text("a file is in the way")
    blocked = box.trainer("'blocked'")
    blocked.log([0])
    box.run("""
        for run in range(20):
            w = summaryd.SummaryWriter(f"run{run}")
            w.add_scalar("loss", nan if run == 0 else 1, 0)
        w.add_text("huge", "x" * 2**27)
    """)
    labels = '{receiver="default-webhook",type="webhook"}'
    wait_for(
        lambda: (
            series(url)["summaryd_disk_errors_total"]
            and series(url)[f"summaryd_notifications_failed_total{labels}"]
        )
    )
    after = series(url)
    assert after.keys() == before.keys()
    assert (after["summaryd_records_dropped_total"], after[f"summaryd_receiver_up{labels}"]) == (
        1,
        0,
    )


def test_metrics_beyond_loopback_need_their_flag(box):
    refused = box.cli(
        "serve", "--logdir", "logs", "--listen", box.address, "--metrics", "0.0.0.0:0", expect=2
    )
    assert "--insecure-metrics" in refused.stderr
    flags = ("--listen", box.address, "--metrics", "[::1]:0")
    assert "IPv4" in box.cli("serve", "--logdir", "logs", *flags, expect=2).stderr


# By alert: the series that make it fire within 30 minutes, and those that do not.
RULES = {
    "SummarydDown": ({'up{job="summaryd"}': "1 0x30"}, {'up{job="summaryd"}': "1x30"}),
    "SummarydDiskErrors": (
        {"summaryd_disk_errors_total": "0+5x30"},
        {"summaryd_disk_errors_total": "5x30"},
    ),
    "SummarydRecordsLost": (
        {"summaryd_records_dropped_total": "0+1x30", "summaryd_records_refused_total": "0x30"},
        {"summaryd_records_dropped_total": "3x30", "summaryd_records_refused_total": "0x30"},
    ),
    "SummarydBacklogGrowing": (
        {"summaryd_backlog_records": "0+200000x30"},
        {"summaryd_backlog_records": "9000000-1000x30"},
    ),
    "SummarydCallsRefused": (
        {"summaryd_calls_refused_total": "0+9x30"},
        {"summaryd_calls_refused_total": "0x27 1x3"},
    ),
    "SummarydReceiverDown": (
        {"summaryd_receiver_up": "0x30", "summaryd_notifications_pending": "1x30"},
        {"summaryd_receiver_up": "1x30", "summaryd_notifications_pending": "1x30"},
    ),
    "SummarydNotificationsLost": (
        {"summaryd_notifications_failed_total": "0x25 1x5"},
        {"summaryd_notifications_failed_total": "1x30"},
    ),
}


@pytest.mark.parametrize("alert", re.findall(r"alert: (\w+)", (GRAFANA / "rules.yml").read_text()))
def test_each_rule_fires_when_it_should(tmp_path, alert):
    subprocess.run(["promtool", "check", "rules", GRAFANA / "rules.yml"], check=True)
    firing = f'count(ALERTS{{alertname="{alert}",alertstate="firing"}}) or vector(0)'
    tests = [
        {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in inputs.items()],
            "promql_expr_test": [
                {
                    "expr": firing,
                    "eval_time": "30m",
                    "exp_samples": [{"labels": "{}", "value": expected}],
                }
            ],
        }
        for inputs, expected in zip(RULES[alert], (1, 0), strict=True)
    ]
    (tmp_path / "test.yml").write_text(
        json.dumps({"rule_files": [str(GRAFANA / "rules.yml")], "tests": tests})
    )
    subprocess.run(["promtool", "test", "rules", tmp_path / "test.yml"], check=True)
