"""Inputs for a published model."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from dfdx_py import nn
from dfdx_py.atomic import FilePath
from dfdx_py.dtypes import i64
from dfdx_py.errors import ArgumentError, DTypeError
from dfdx_py.models import examples, synthetic
from dfdx_py.models.examples import DECODER_TOKENS, WINDOW, Arrays, Decoder, Texts
from dfdx_py.models.gpt2 import GPT2
from dfdx_py.models.language import LanguageModel
from dfdx_py.models.resnet import ResNet
from dfdx_py.models.sources import Source
from dfdx_py.models.t5 import T5
from dfdx_py.models.windows import Encoder
from dfdx_py.tensor import Tensor
from dfdx_py.tensor.ops.creation import array

SENTENCE = "The old lighthouse keeper climbed the stairs every evening to watch the ships return."
_TASK = "translate English to German: The garden is beautiful in spring."


def example_inputs(
    name_or_folder: FilePath, model: nn.Module[Any, Any], text: str | None = None
) -> dict[str, Tensor]:
    """The keyword inputs of one call of `model`, on its device, with a batch of one.

    A language model gets all of `text` or a default sentence, and T5's decoder the start of the
    model's own greedy answer to it. ResNet gets a fixed, smooth picture in the model's dtype.
    """
    _check("example_inputs", model, text is not None)
    if isinstance(model, ResNet):
        return _tensors(model, {"pixel_values": synthetic.ball(model.config.num_channels)[None]})
    if text is None:
        text = _TASK if isinstance(model, T5) else SENTENCE
    encoder = Encoder(name_or_folder)
    ids = encoder.framed(encoder.ids("example_inputs", text))
    inputs = {"input_ids": array([ids], dtype=i64, device=model.device)}
    if isinstance(model, T5):
        inputs["decoder_input_ids"] = model.generate(inputs["input_ids"], DECODER_TOKENS - 1)
    return inputs


def example_batches(
    name_or_folder: FilePath, model: nn.Module[Any, Any], texts: str | Iterable[str] | None = None
) -> list[dict[str, Tensor]]:
    """Varied keyword inputs on the model's device, for `precision.plan(model, batches=...)`.

    A language model gets model-written texts of up to 512 tokens, some of them padded, and ResNet
    synthetic pictures. Each of `texts` is a batch instead, or several if it is longer than that or
    than the model allows. T5's decoder gets the model's own greedy answer, or in some batches text.
    """
    op, own = "example_batches", None
    if texts is not None:
        is_one = isinstance(texts, str | bytes) or not isinstance(texts, Iterable)
        listed: list[Any] = [texts] if is_one else list(texts)
        if not listed:
            raise ArgumentError(f"{op}: texts is empty. Leave it out for the default ones.")
        own = Texts(op, listed)
    return described_batches(name_or_folder, model, own)[0]


def described_batches(
    name_or_folder: FilePath, model: Any, texts: Texts | None
) -> tuple[list[dict[str, Tensor]], dict[str, Any]]:
    """`example_batches`, and what they are."""

    def answer(batch: Arrays) -> Any:
        return model.generate(**_tensors(model, batch), max_new_tokens=DECODER_TOKENS - 1).numpy()

    _check(texts.op if texts else "example_batches", model, texts is not None)
    config = model.config
    if isinstance(model, ResNet):
        found = examples.of_pictures(Source(name_or_folder), config.num_channels)
    else:
        window = min(WINDOW, config.n_positions) if isinstance(model, GPT2) else WINDOW
        decoder = Decoder(config.decoder_start_token_id, answer) if isinstance(model, T5) else None
        padding = config.pad_token_id if config.pad_token_id in range(config.vocab_size) else 0
        found = examples.of_text(
            name_or_folder, texts, window, padding, decoder, pads_left=decoder is None
        )
    return [_tensors(model, batch) for batch in found.batches], found.about


def _check(op: str, model: object, has_text: bool) -> None:
    if not isinstance(model, ResNet | LanguageModel):
        raise DTypeError(f"{op}: needs a ResNet, GPT2, Llama or T5, got {type(model).__name__}.")
    if has_text and isinstance(model, ResNet):
        raise ArgumentError(f"{op}: a ResNet takes images, not text.")


def _tensors(model: nn.Module[Any, Any], batch: Arrays) -> dict[str, Tensor]:
    return {
        name: array(x, dtype=model.dtype if x.dtype.kind == "f" else i64, device=model.device)
        for name, x in batch.items()
    }
