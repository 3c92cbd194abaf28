"""Texts as vectors, by a sentence model that the user names. It needs the `text` extra."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from dualjax.base.errors import InputError
from dualjax.io.sheet import refusing

MAX_TOKENS, TEXTS_AT_A_TIME = 128, 32


def sentence_vectors(texts: Sequence[str], model: str) -> np.ndarray:
    """[texts, width] the mean of each text's token vectors, at unit length."""
    tokenizer, session = _loaded(model)
    tokens = [tokenizer.encode(text[: 30 * MAX_TOKENS]).ids for text in texts]
    tokens = [each[: MAX_TOKENS - 1] + each[MAX_TOKENS - 1 :][-1:] for each in tokens]
    order, found = np.argsort([*map(len, tokens)], kind="stable"), []
    for batch in np.split(order, range(TEXTS_AT_A_TIME, len(order), TEXTS_AT_A_TIME)):
        lengths = np.array([len(tokens[j]) for j in batch])
        mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
        ids = np.zeros_like(mask)
        ids[mask > 0] = np.concatenate([tokens[j] for j in batch])
        given = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * mask}
        hidden = session.run(None, {each.name: given[each.name] for each in session.get_inputs()})
        found.append(np.einsum("tw,twh->th", mask.astype(np.float32), hidden[0]))
    sums = np.vstack(found)[np.argsort(order)]
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


@cache
def _loaded(model: str) -> tuple[Any, Any]:
    try:
        from huggingface_hub import hf_hub_download
        from onnxruntime import InferenceSession
        from tokenizers import Tokenizer
    except ImportError as error:
        cause = f"needs {error.name}; install dualjax with its `text` extra"
        raise InputError(f"the sentence model {model!r} {cause}") from None

    def path(name: str) -> str:
        folder = Path(model).expanduser()
        return str(folder / name) if folder.is_dir() else hf_hub_download(model, name)

    cause = "is no folder or Hugging Face model with tokenizer.json and onnx/model.onnx"
    with refusing(f"text_model={model!r}", cause, Exception):
        tokenizer = Tokenizer.from_file(path("tokenizer.json"))
        tokenizer.padding = None
        return tokenizer.compile(), InferenceSession(path("onnx/model.onnx"))
