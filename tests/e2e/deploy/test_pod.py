"""The Kubernetes pod's settings and probes, on a real daemon. tests/deploy has the API server."""

import json
import os
import shutil
import subprocess

import yaml

from tests.support.daemon import BUILD, ROOT, Daemon

FOLDER = ROOT / "docs/deploy/kubernetes"


def test_a_pod_joins_with_the_whole_catalog_and_returns_without_its_sources(tiny, plain, tmp_path):
    def here(text):
        for mount in ("/var/lib/lorad", "/etc/lorad"):
            text = text.replace(mount, str(tmp_path))
        return text

    def has_started():
        command = [here(word) for word in container["startupProbe"]["exec"]["command"]]
        return subprocess.run(command, env=daemon.environment).returncode == 0

    def write_catalog(*names):
        versions = [[{"version": 4, "source": f"./{name}"}] for name in names]
        adapters = [
            {"name": name, "version": 4, "versions": each}
            for name, each in zip(names, versions, strict=True)
        ]
        (tmp_path / "catalog.json").write_text(json.dumps(shipped | {"adapters": adapters}))

    shipped = json.loads((FOLDER / "catalog.json").read_text())
    objects = yaml.safe_load_all((FOLDER / "lorad.yaml").read_text())
    pod = next(each for each in objects if each["kind"] == "StatefulSet")["spec"]["template"][
        "spec"
    ]
    (container,) = pod["containers"]
    settings = {each["name"]: here(each["value"]) for each in container["env"]}
    pause_s = int(container["lifecycle"]["preStop"]["exec"]["command"][-1])
    assert pause_s + int(settings["LORAD_DRAIN_TIMEOUT"]) < pod["terminationGracePeriodSeconds"]

    settings |= {"LORAD_API_KEY": "secret", "LORAD_LISTEN": "127.0.0.1:0"}
    settings["PATH"] = f"{BUILD}:{os.environ['PATH']}"
    daemon = Daemon(tiny.model(), without=["--state", "--served-model-name"], environment=settings)
    daemon.environment["LORAD_SOCKET"] = str(daemon.socket)
    write_catalog("sql")
    assert not has_started()
    with daemon:
        assert not has_started()
        shutil.copytree(plain["r5"], tmp_path / "sql")
        assert has_started() and daemon.complete("Hi", model="sql@4", max_tokens=1)
        for probe in ("readinessProbe", "livenessProbe"):
            assert daemon.tcp().get(container[probe]["httpGet"]["path"]).status == 200

        daemon.stop()
        assert not has_started()
        shutil.rmtree(tmp_path / "sql")
        daemon.start()
        assert has_started() and daemon.complete("Hi", model="sql", max_tokens=1)
        write_catalog("sql", "unreachable")
        assert not has_started()
