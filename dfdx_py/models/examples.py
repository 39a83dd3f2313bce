"""Varied batches as NumPy arrays, for our models and transformers' alike."""

from __future__ import annotations

import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dfdx_py.atomic import FilePath
from dfdx_py.errors import FileFormatError
from dfdx_py.models import synthetic
from dfdx_py.models.sources import NoAnswerError, Source
from dfdx_py.models.windows import Encoder, Ids, sampled, windows

WINDOW = 512
MAX_TOKENS = 4096
DECODER_TOKENS = 16
_FORCED_TOKENS = 64
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}

Arrays = dict[str, NDArray[Any]]


class Examples(NamedTuple):
    batches: list[Arrays]
    about: dict[str, Any]
    """What they are and where they came from, as JSON. "description" says it in words."""


@dataclass(frozen=True)
class Texts:
    """A user's texts. Those `given` are used whole, and the `files` up to `max_tokens` in all."""

    op: str
    given: Sequence[str] = ()
    files: Mapping[str, str] = field(default_factory=dict)
    max_tokens: int = MAX_TOKENS


class Decoder(NamedTuple):
    start: int
    answer: Callable[[Arrays], NDArray[Any]]
    """The start token and the model's greedy answer, for the encoder's inputs."""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun if count == 1 else noun + ('es' if noun == 'batch' else 's')}"


def of_text(
    name_or_folder: FilePath,
    texts: Texts | None,
    window: int,
    padding: int | None,
    decoder: Decoder | None = None,
    *,
    pads_left: bool = False,
) -> Examples:
    """Rows of at most `window` tokens. Without a `padding` token, each batch has one row."""
    encoder = Encoder(name_or_folder)
    if texts is None:
        listed, about = _default_rows(encoder, window, padding is not None)
    else:
        listed, about = _own_rows(encoder, window, texts)
    batches = []
    for rows, forced in listed:
        batch = _padded([encoder.framed(row) for row in rows], padding or 0, pads_left)
        if decoder and forced is not None:
            answer = encoder.framed(forced[: encoder.room(min(_FORCED_TOKENS, window) - 1)])
            batch["decoder_input_ids"] = np.array([[decoder.start, *answer]] * len(rows), np.int64)
        elif decoder:
            batch["decoder_input_ids"] = decoder.answer(batch)
        batches.append(batch)
    longest = max(batch["input_ids"].shape[1] for batch in batches)
    about["description"] += f", in rows of up to {longest}"
    return Examples(batches, about | {"longest": longest})


_Rows = list[tuple[list[Ids], Ids | None]]
"""For each batch its rows, and the text that a decoder is fed in place of its own answer."""


def _default_rows(encoder: Encoder, window: int, pads: bool) -> tuple[_Rows, dict[str, Any]]:
    file = resources.files("dfdx_py.models") / "texts.toml"
    listed: _Rows = []
    for entry in tomllib.loads(file.read_text("utf-8"))["batch"]:
        room = encoder.room(min(entry["tokens"], window))
        rows = [encoder.ids(file.name, row)[:room] for row in entry["rows"][: None if pads else 1]]
        # Rows that were cut to one length would need no padding.
        rows[1:] = [row[: max(len(rows[0]) - 1, 1)] for row in rows[1:]]
        forced = encoder.ids(file.name, entry["answer"]) if "answer" in entry else None
        listed.append((rows, forced))
    used = sum(len(row) for rows, _ in listed for row in rows)
    description = (
        "the default, model-written texts (prose, dialogue, code, numbers, other scripts, "
        f"repeats): {counted(used, 'token')}"
    )
    return listed, {"source": "model-written", "description": description, "tokens": used}


def _own_rows(encoder: Encoder, window: int, texts: Texts) -> tuple[_Rows, dict[str, Any]]:
    given = [encoder.ids(texts.op, text) for text in texts.given]
    files = [encoder.ids(name, text) for name, text in texts.files.items()]
    room = encoder.room(window)
    rows = windows(given, room) + sampled(files, room, texts.max_tokens)
    # Every third goes to the end, so that what is held back comes from all over the text.
    rows = [row for n, row in enumerate(rows) if n % 3 != 1] + rows[1::3]
    used, total = sum(map(len, rows)), sum(map(len, given + files))
    names = [counted(len(given), "given text")] if given else []
    amount = f"{counted(used, 'token')}, none left out"
    if used < total:
        amount = f"{used:,} of {total:,} tokens, taken evenly (--max-tokens allows more)"
    about = {
        "source": "given",
        "description": f"{', '.join([*names, *texts.files])}: {amount}",
        "texts": len(given),
        "files": [*texts.files],
        "tokens": used,
        "total_tokens": total,
    }
    return [([row], row if n % 2 else None) for n, row in enumerate(rows)], about


def _padded(rows: list[list[int]], padding: int, on_left: bool) -> Arrays:
    shape = len(rows), max(map(len, rows))
    ids, mask = np.full(shape, padding, np.int64), np.zeros(shape, np.int64)
    for n, row in enumerate(rows):
        place = slice(-len(row), None) if on_left else slice(len(row))
        ids[n, place], mask[n, place] = row, 1
    return {"input_ids": ids, "attention_mask": mask}


def of_pictures(source: Source, channels: int, size: Any = 224) -> Examples:
    """Pairs of pictures, cropped and normalised as the model's preprocessor would."""
    try:
        source.file(name := "preprocessor_config.json")
    except (FileFormatError, NoAnswerError):
        entries, how = {}, f"with ImageNet's statistics, for want of a {name}"
    else:
        entries, how = source.entries(name), f"as in {name}"
    usual = {key: x if channels == 3 else np.mean(x) for key, x in _IMAGENET.items()}
    entries = usual | {key: value for key, value in entries.items() if value is not None}
    try:
        if entries.get("do_center_crop", True):
            size = entries.get("crop_size", size)
        size = (size["height"], size["width"]) if isinstance(size, dict) else size
        height, width = map(int, np.broadcast_to(size, 2))
        pixels = 255 * synthetic.pictures(channels, height, width)
        if entries.get("do_rescale", True):
            pixels *= entries.get("rescale_factor", 1 / 255)
        if entries.get("do_normalize", True):
            pixels -= np.reshape(entries["image_mean"], (-1, 1, 1))
            pixels /= np.reshape(entries["image_std"], (-1, 1, 1))
    except (ValueError, TypeError, KeyError) as error:
        cause = f"{name} does not fit pictures of {counted(channels, 'channel')} ({error})."
        raise FileFormatError(source.fault(cause)) from None
    description = (
        f"{len(pixels)} synthetic pictures of {height} x {width} (smooth, textures, edges, noise, "
        f"flat, checkered), normalised {how}"
    )
    batches = [{"pixel_values": pair} for pair in np.split(pixels, len(pixels) // 2)]
    return Examples(batches, {"source": "synthetic", "description": description})


def of_sounds(rate: int, features: Callable[[NDArray[Any]], Arrays]) -> Examples:
    batches = [features(wave) for wave in synthetic.sounds(rate)]
    description = (
        f"{len(batches)} synthetic sounds (speech-like, tones, noise, silence, clicks, clipped, "
        "quiet)"
    )
    return Examples(batches, {"source": "synthetic", "description": description})
