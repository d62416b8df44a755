"""Where published tokenizers, templates and configs lie. Tests that need them skip without them."""

from pathlib import Path

REAL_DATA = Path(__file__).resolve().parents[3] / "shared/real"
