"""Detection of telephone-band audio, independent of the sample rate at which it is stored."""

import numpy as np
from jaxtyping import Float

from rpl_jax.data.table import Table
from rpl_jax.errors import warn

TELEPHONE_HZ = 4_500
WIDEBAND_HZ = 6_000
_FFT_SIZE = 256
_BIN_HZ = 62.5
_MAX_FRAMES = 2_000
_MIN_RELATIVE_POWER = 10 ** (-50 / 10)
_TELEPHONE_LABEL = "telephone-band (8 kHz) audio"
_WIDEBAND_LABEL = "wideband audio"


def measure_bandwidth(waveform: Float[np.ndarray, " samples"]) -> float:
    """Return the highest frequency, in Hz, whose power is within 50 dB of the speech band's.

    `waveform` must be sampled at 16 kHz.
    """
    frames = waveform[: len(waveform) // _FFT_SIZE * _FFT_SIZE].reshape(-1, _FFT_SIZE)
    stride = 1 + len(frames) // _MAX_FRAMES
    spectra = np.fft.rfft(frames[::stride] * np.blackman(_FFT_SIZE)[None])
    power = np.square(np.abs(spectra)).mean(axis=0)
    speech_power = power[round(300 / _BIN_HZ) : round(3_400 / _BIN_HZ)].mean()
    occupied_bins = np.flatnonzero(power >= _MIN_RELATIVE_POWER * speech_power)
    return float(occupied_bins[-1] * _BIN_HZ)


def compute_narrowness(table: Table) -> Float[np.ndarray, " clips"]:
    """Return a weight for each clip of `table`, from 0 for wideband to 1 for telephone-band.

    A clip whose bandwidth was not measured gets 0.
    """
    if table.bandwidths is None:
        return np.zeros(len(table))
    return np.nan_to_num(np.interp(table.bandwidths, (TELEPHONE_HZ, WIDEBAND_HZ), (1, 0)))


def warn_of_band_mismatch(enrolled: Table, test: Table) -> None:
    """Warn if `test` has telephone-band clips and `enrolled` is wideband, or the reverse."""
    if enrolled.bandwidths is None or test.bandwidths is None:
        return
    # An unmeasured bandwidth is NaN, which counts as neither band.
    if (enrolled.bandwidths >= TELEPHONE_HZ).mean() > 0.9:
        mismatched_ids = test.ids[test.bandwidths < TELEPHONE_HZ]
        test_band, enrolled_band = _TELEPHONE_LABEL, _WIDEBAND_LABEL
    elif (enrolled.bandwidths < TELEPHONE_HZ).mean() > 0.9:
        mismatched_ids = test.ids[test.bandwidths >= TELEPHONE_HZ]
        test_band, enrolled_band = _WIDEBAND_LABEL, _TELEPHONE_LABEL
    else:
        return
    if len(mismatched_ids) > 0:
        suffix = f" and {len(mismatched_ids) - 1} more" if len(mismatched_ids) > 1 else ""
        warn(
            f"{mismatched_ids[0]}{suffix}: {test_band}, but the enrolment is "
            f"{enrolled_band}; expect lower scores, or enrol clips of the same bandwidth"
        )
