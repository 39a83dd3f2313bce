"""Synthetic pictures and sounds. Each list is varied before and within its last third."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray


def ball(channels: int, height: int = 224, width: int = 224) -> NDArray[Any]:
    """A shaded, striped ball before a wavy gradient, spread about like a normalised photograph."""
    channel = np.arange(channels)[:, None, None]
    y, x = np.linspace(-1, 1, height)[:, None], np.linspace(-1, 1, width)
    radius = np.hypot(x - 0.15, y + 0.1)
    inside = 1 / (1 + np.exp((radius - 0.55) * 40))
    stripes = 1.4 * np.cos(2 * channel) - 1.5 * radius + 0.7 * np.sin(22 * (x + 0.6 * y**2))
    ground = 0.9 * y * np.cos(channel + 2) + 0.5 * np.sin(5 * x + channel) * np.cos(7 * y) + 0.3
    picture: NDArray[Any] = inside * stripes + (1 - inside) * ground
    return picture


def pictures(channels: int, height: int, width: int) -> NDArray[Any]:
    """(12, channels, height, width), from 0 for black to 1 for white."""
    rng, shape = np.random.default_rng(0), (channels, height, width)
    channel, y, x = np.indices(shape)

    def texture(slope: float) -> Any:
        """Amplitudes fall as 1/f^slope, and the channels are correlated, as in photographs."""
        frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.fftfreq(width))
        frequency[0, 0] = np.inf
        noise = rng.normal(size=shape[1:]) + 0.5 * rng.normal(size=shape)
        field = np.fft.ifft2(np.fft.fft2(noise) / frequency**slope).real
        return 0.45 + 0.25 * field / (field.std() or 1)

    def boxes() -> Any:
        canvas = texture(2)
        for top, left, down, across in rng.random((40, 4)):
            inside = (abs(y / height - top) < down / 6) & (abs(x / width - left) < across / 6)
            canvas = np.where(inside, rng.random((channels, 1, 1)), canvas)
        return canvas

    ink = (rng.random(shape[1:]) < 0.45)[y // 2, x // 2] & (y % 16 < 10) & (x % 8 < 6)
    listed = [
        0.45 + 0.225 * ball(*shape),
        rng.random(shape),
        texture(1),
        np.zeros(shape),
        ~ink,
        boxes(),
        (x + y) % 2,
        (3 * x // width + 3 * (3 * y // height)) >> channel % 3 & 1,  # Saturated colours.
        texture(1.4),
        np.ones(shape),
        (x // 14 + y // 14) % 2,
        0.6 * boxes() + 0.4 * texture(0.7),
    ]
    stacked: NDArray[Any] = np.stack(listed).clip(0, 1)
    return stacked


def sounds(rate: int) -> list[NDArray[Any]]:
    """Six waves of 1 to 3 seconds, between -1 and 1."""
    rng = np.random.default_rng(0)
    time = np.arange(3 * rate) / rate

    def voice(pitch: float) -> Any:
        """Syllables: the harmonics of a wavering pitch under two moving formants, and hisses."""
        pitches = pitch * (1 + 0.15 * np.sin(4 * time))
        phase = 2 * np.pi * np.cumsum(pitches) / rate
        formants = 550 + 250 * np.sin(9 * time), 1600 + 600 * np.cos(7 * time)
        vowels = sum(
            np.sin(n * phase) / (1 + ((n * pitches - formant) / 120) ** 2)
            for n in range(1, 25)
            for formant in formants
        )
        beat = np.sin(2 * np.pi * 3 * time)
        wave = vowels * beat.clip(0) + 0.1 * rng.normal(size=len(time)) * (beat < -0.8)
        return wave / np.abs(wave).max()

    chirp = np.sin(2 * np.pi * (50 * time + 0.07 * rate * time**2))
    chord = sum(np.sin(2 * np.pi * pitch * time) for pitch in (220, 277, 330, 1760)) / 4
    clicks = (np.arange(len(time)) % (rate // 5) == 0) & (time > 1)  # After a second of silence.
    listed = [
        0.4 * voice(120),
        np.where(time < 2, 0.8 * chirp, 0.4 * rng.normal(size=len(time))),
        clicks[: 2 * rate],
        8 * voice(170)[:rate],  # Clipped.
        0.003 * voice(220) + 0.0003 * rng.normal(size=len(time)),
        (0.9 * chord + 0.05 * rng.normal(size=len(time)))[: 2 * rate],
    ]
    return [wave.astype(np.float32).clip(-1, 1) for wave in listed]
