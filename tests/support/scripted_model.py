"""A tiny model that can be made to say given pieces of text."""

import json
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from tests.oracle.tiny import Tiny
from tests.oracle.tokenizer import END, write_byte_level

FIRST_PIECE = 256


class ScriptedModel:
    """Writes a model whose tokenizer has a token for each byte and for each piece."""

    def __init__(
        self, tiny: Tiny, folder: Path, pieces: Sequence[str], special: Collection[str]
    ) -> None:
        self.folder = folder
        self.tokens = {piece: token for token, piece in enumerate(pieces, FIRST_PIECE)}
        shutil.copytree(tiny.model(), folder)
        unused = [f"<{i}>" for i in range(FIRST_PIECE + len(pieces), END + 1)]
        write_byte_level(folder, [], [*pieces, *unused])
        tokenizer = json.loads((folder / "tokenizer.json").read_text())
        for token in tokenizer["added_tokens"][: len(pieces)]:
            token["special"] = token["content"] in special
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        names = {"bos_token": "<317>", "eos_token": "<319>"}
        (folder / "tokenizer_config.json").write_text(json.dumps(names))

    def saying(self, *script: str) -> dict[str, Any]:
        """The openai package's fields that make it say up to five pieces in order, and then end.

        A piece that is in the prompt, or that a grammar forbids, is passed over.
        """
        order = [*(self.tokens[piece] for piece in script), END]
        biases = {token: 100 - 18 * place for place, token in enumerate(order)}
        return {"logit_bias": biases, "temperature": 0, "extra_body": {"repetition_penalty": 1000}}
