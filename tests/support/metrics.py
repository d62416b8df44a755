"""Reads a daemon's /metrics."""

import re

SAMPLE = re.compile(r"([\w:]+)(?:\{(.*)\})? (\S+)")
LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')


class Scrape:
    def __init__(self, daemon):
        self.text = daemon.get("/metrics").text
        self.samples = [
            (
                name,
                {key: re.sub(r"\\(.)", r"\1", text) for key, text in LABEL.findall(labels or "")},
                float(value),
            )
            for line in self.text.splitlines()
            if not line.startswith("#")
            for name, labels, value in [SAMPLE.fullmatch(line).groups()]
        ]

    def find(self, name, **wanted):
        return [
            (labels, value)
            for found, labels, value in self.samples
            if found == name and wanted.items() <= labels.items()
        ]

    def value(self, name, **wanted):
        ((_, value),) = self.find(name, **wanted)
        return value
