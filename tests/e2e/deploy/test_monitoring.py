"""The alerts and the dashboard of docs/deploy, against promtool and a real daemon's metrics."""

import json
import re
import subprocess

import pytest
import yaml

from tests.support.daemon import ROOT, Daemon

ALERTS = ROOT / "docs/deploy/monitoring/alerts.yml"
DASHBOARD = ROOT / "docs/deploy/monitoring/dashboard.json"
ALERT_TESTS = ROOT / "tests/deploy/alerts.yml"
SELECTOR = re.compile(r"\b(?:lorad_|vllm:)\w+(?:\{[^}]*\})?")
GROUPING = re.compile(r"\bby \(([^)]*)\)")


def promtool(*arguments):
    result = subprocess.run(["promtool", *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def rules():
    return yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]


def test_each_alert_fires_when_it_should_and_not_otherwise():
    promtool("check", "rules", "--lint-fatal", ALERTS)
    promtool("test", "rules", ALERT_TESTS)
    tests = yaml.safe_load(ALERT_TESTS.read_text())["tests"]
    tested = {case["alertname"] for test in tests for case in test["alert_rule_test"]}
    assert tested == {rule["alert"] for rule in rules()}


def test_the_shipped_scrape_job_is_valid_and_sends_a_key():
    config = ALERTS.with_name("prometheus.yml")
    promtool("check", "config", "--syntax-only", config)
    (job,) = yaml.safe_load(config.read_text())["scrape_configs"]
    assert job["job_name"] == "lorad" and job["authorization"]["credentials_file"]


@pytest.fixture(scope="module")
def series(tiny):
    """Two scrapes of a daemon with a request between them, as promtool's input."""

    def scrape():
        daemon.complete("Hello", model="a", max_tokens=3, ignore_eos=True)
        lines = daemon.get("/metrics").text.splitlines()
        return dict(line.rsplit(" ", 1) for line in lines if not line.startswith("#"))

    def labelled(name):
        metric, _, labels = name.partition("{")
        return f'{metric}{{job="lorad",instance="gpu1",{labels or "}"}'

    with Daemon(tiny.model(), adapters=tiny.adapters("a")) as daemon:
        first, second = scrape(), scrape()
    return [{"series": labelled(name), "values": f"{first[name]} {second[name]}"} for name in first]


def require_data(queries, series, folder):
    """Has Prometheus' own engine evaluate each query, which has to give at least one series."""
    checks = [
        {"expr": f"count({query}) > bool 0", "eval_time": "1m", "exp_samples": [{"value": 1}]}
        for query in queries
    ]
    assert checks
    test = {"interval": "1m", "input_series": series, "promql_expr_test": checks}
    (folder / "test.yml").write_text(yaml.safe_dump({"tests": [test]}))
    promtool("test", "rules", folder / "test.yml")


def test_the_alerts_name_only_metrics_and_labels_that_a_daemon_has(series, tmp_path):
    queries = []
    for rule in rules():
        named = re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"])
        named += ", ".join(GROUPING.findall(rule["expr"])).replace(",", " ").split()
        # A status has a series only once a request has ended with it.
        for selector in SELECTOR.findall(re.sub(r'status=~?"[^"]*"', 'status!=""', rule["expr"])):
            metric, _, matchers = selector.partition("{")
            present = "".join(f'{label}!="",' for label in named)
            queries.append(f"{metric}{{{present}{matchers or '}'}")
        assert SELECTOR.search(rule["expr"]) or rule["expr"].startswith("up{")
    require_data(queries, series, tmp_path)


def test_every_query_of_the_dashboard_has_data_with_the_labels_of_its_legend(series, tmp_path):
    dashboard = json.loads(DASHBOARD.read_text())
    queries = SELECTOR.findall(json.dumps(dashboard["templating"]))
    for target in (target for panel in dashboard["panels"] for target in panel.get("targets", [])):
        query = target["expr"].replace("$instance", "gpu1").replace("$__rate_interval", "5m")
        queries.append(query)
        for label in re.findall(r"\{\{(\w+)\}\}", target["legendFormat"]):
            queries.append(f"({query}) unless on ({label}) vector(1)")
    require_data(queries, series, tmp_path)
