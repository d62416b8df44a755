"""Adapters whose keys meant something else to the PEFT that saved them. Needs only numpy."""

from pathlib import Path

from tests.oracle.features import TIED, Feature

OLDER_SAVED = Path(__file__).parent / "saved/adapters-peft-0.18"
_TIE = {"ensure_weight_tying": True}

OLDER_FEATURES = {
    "both-saved": Feature(TIED, _TIE | {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "embedding-saved": Feature(TIED, _TIE | {"modules_to_save": ["embed_tokens"]}),
    "embedding-targeted": Feature(
        TIED, _TIE | {"target_modules": ["embed_tokens", "o_proj"]}, saves_embeddings=False
    ),
    "head-targeted": Feature(
        TIED, _TIE | {"target_modules": ["lm_head", "o_proj"]}, saves_embeddings=False
    ),
}
OLDER_ADAPTERS = {name: OLDER_SAVED / name for name in OLDER_FEATURES}
