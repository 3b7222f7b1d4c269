"""Batches for a language model: from a user's text, or from text that the model writes itself."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from qlayers._framework.host import to_array, to_tensor
from qlayers._framework.protocol import Module, Tensor
from qlayers._layers.linear import LinearMixin
from shared_kernels.formats import ceil_div

SELF = "self"
_ROW, _ROWS_IN_BATCH = 256, 8
_FEWEST_TOKENS, _TOKENS_PER_FEATURE = 12288, 8
_PASSAGE, _PASSAGES_AT_ONCE = 64, 128  # Many short passages cover more subjects than a few long ones.
_QUOTE = 8  # tokens
_PIECE, _MOST_PIECES = 2**14, 256  # characters of a large file that are tokenized


def read_text(path: str | os.PathLike[str]) -> str:
    file = Path(path).expanduser()
    if not file.exists():
        raise FileNotFoundError(f"there is no text file {file}")
    data = file.read_bytes()
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text: byte {error.start} is invalid") from None
    if not text.strip():
        raise ValueError(f"{file} holds no text")
    return text.replace("\r\n", "\n")


class TextBatches:
    """For a model of transformers or PaddleFormers. `tokens` is the most that it is given."""

    def __init__(
        self, layer_type: type[LinearMixin], model: Module, tokenizer: Any, tokens: int | None = None
    ) -> None:
        if (name := getattr(model, "main_input_name", "input_ids")) != "input_ids":
            raise ValueError(f"{type(model).__name__} takes {name}, not text; give it batches in Python")
        self._layer_type, self._framework, self._model = layer_type, layer_type._framework, model
        self._device, self._tokenizer = self._framework.device(next(iter(model.parameters()))), tokenizer
        config = model.config.get_text_config() if hasattr(model.config, "get_text_config") else model.config
        self._tokens = tokens or max(_FEWEST_TOKENS, _TOKENS_PER_FEATURE * getattr(config, "hidden_size", 0))
        self._length = min(_ROW, getattr(config, "max_position_embeddings", None) or _ROW)
        # What the tokenizer puts around a text, such as a BOS token, goes around each row.
        bare, framed = self._encode("a"), tokenizer("a")["input_ids"]
        if not bare:
            raise ValueError(f"{tokenizer.name_or_path} has no tokenizer's files, which text needs")
        start = framed.index(bare[0])
        self._before, self._after = framed[:start], framed[start + len(bare) :]

    def of(self, text: str) -> list[dict[str, Tensor]]:
        """Rows are taken evenly from all of a long text."""
        if not text.strip():
            raise ValueError("there is no text to call the model on")
        step = max(len(text) // _MOST_PIECES, _PIECE)
        return self.of_tokens(
            self._encode("".join(text[at : at + _PIECE] for at in range(0, len(text), step)))
        )

    def of_tokens(self, tokens: list[int]) -> list[dict[str, Tensor]]:
        length = min(self._length - len(self._before) - len(self._after), len(tokens), self._tokens)
        count = ceil_div(min(self._tokens, len(tokens)), length)
        starts = np.linspace(0, len(tokens) - length, count).astype(int)
        rows = np.array([[*self._before, *tokens[at : at + length], *self._after] for at in starts])
        # Given labels, an encoder-decoder makes its decoder's inputs from them.
        names = ["input_ids", *["labels"] * bool(self._model.config.is_encoder_decoder)]
        return [
            dict.fromkeys(names, self._tensor(rows[top : top + _ROWS_IN_BATCH]))
            for top in range(0, count, _ROWS_IN_BATCH)
        ]

    def own_tokens(self) -> list[int]:
        """Passages that the model writes, each from a random token, and quotes of them. The seed is fixed."""
        model = self._model
        # PaddleFormers says of some causal models that they cannot, though they can.
        can_write = type(model).__name__.endswith("ForCausalLM") or model.can_generate()
        if model.config.is_encoder_decoder or not can_write:
            raise ValueError(f"{type(model).__name__} cannot write text from nothing; give it a text file")
        rng, length = np.random.default_rng(0), min(_PASSAGE, self._length - len(self._before))
        # A vocabulary begins with bytes and its commonest words, and has rare fragments later.
        common = np.arange(len(self._tokenizer))[len(self._tokenizer) // 500 : len(self._tokenizer) // 5]
        count = ceil_div(self._tokens, length + length // 2)
        starts = rng.choice(np.setdiff1d(common, self._tokenizer.all_special_ids), count)
        groups = np.array_split(starts, ceil_div(count, _PASSAGES_AT_ONCE))
        with tqdm(desc="Writing text", total=len(groups) * (length - 1), disable=None, leave=False) as bar:
            passages = np.concatenate([self._passages(group, length, rng, bar) for group in groups])
        return _with_quotes(passages).ravel()[: self._tokens].tolist()

    def _passages(self, starts: np.ndarray, length: int, rng: np.random.Generator, bar: tqdm) -> np.ndarray:
        settings = self._model.generation_config or self._model.config
        columns, ends = [starts], getattr(settings, "eos_token_id", None)

        def choose(_: Tensor, logits: Tensor) -> Tensor:
            """Samples in NumPy, so that the framework's random state is neither read nor changed."""
            scores = to_array(self._framework, logits).astype(np.float32, copy=False)
            scores[:, [] if ends is None else ends] = -np.inf
            sums = np.exp(scores - scores.max(1, keepdims=True)).cumsum(1)
            columns.append((sums < rng.random((len(sums), 1), np.float32) * sums[:, -1:]).sum(1))
            scores[:] = -1e4
            scores[np.arange(len(scores)), columns[-1]] = 0
            bar.update()
            return self._tensor(scores)

        prompts = self._tensor(np.array([[*self._before, start] for start in starts]))
        self._layer_type._models.generate(self._model, prompts, length - 1, choose)
        return np.stack(columns, 1)

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _tensor(self, array: np.ndarray) -> Tensor:
        return to_tensor(self._framework, array, self._device)


def _with_quotes(passages: np.ndarray) -> np.ndarray:
    """Half as long again. Real text repeats itself, and a model that is copying has other activations."""
    count, length = passages.shape
    starts = np.random.default_rng(0).integers(length, size=(count, length, 1))
    places = (starts + np.arange(_QUOTE)).reshape(count, -1)[:, : length // 2] % length
    return np.hstack([passages, np.take_along_axis(passages, places, 1)])


def text_batches(
    layer_type: type[LinearMixin],
    model: Module,
    name: str,
    hub: dict[str, Any],
    text: str | None,
    tokens: int | None = None,
) -> list[dict[str, Tensor]]:
    """With the tokenizer of the published model `name`. Given no text, the model writes its own."""
    from transformers import AutoTokenizer  # PaddleFormers requires it too.

    batches = TextBatches(layer_type, model, AutoTokenizer.from_pretrained(name, **hub), tokens)
    return batches.of_tokens(batches.own_tokens()) if text is None else batches.of(text)
