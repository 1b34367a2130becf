"""The registry of encoders: where each one's weights are, and which network reads them."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

from rpl_jax.core.registry import Registry
from rpl_jax.data.encoder_record import EncoderRecord
from rpl_jax.encoders.weights import hugging_face
from rpl_jax.encoders.weights.checkpoints import Checkpoint, Published, get_empty_checkpoint

DEFAULT_ENCODER = "campplus"
DEFAULT_FRAME_ENCODER = "microsoft/wavlm-base-plus"


class RegistryEntry(Protocol):
    """A value of `ENCODERS`: a built-in `Architecture`, or a user's registered function."""

    @property
    def has_frames(self) -> bool: ...


class Architecture(NamedTuple):
    """A built-in network and the source of its weights.

    Attributes:
        find_checkpoint: Maps the requested record and an optional local path to a checkpoint.
        module: The module in `nets` whose `load` function builds the network. The name is part of
            the encoder's fingerprint.
        has_frames: Whether the network outputs frame features.
    """

    find_checkpoint: Callable[[EncoderRecord, Path | None], Checkpoint]
    module: str
    has_frames: bool


CAMPPLUS = Published(
    repository="iic/speech_campplus_sv_zh_en_16k-common_advanced",
    file="campplus_cn_en_common.pt",
    revision="v1.0.0",
    sha256="92f29b94e6948786a26778c9e302525d185bb08c8b9f5252ed98776902840199",
)
ERES2NETV2 = Published(
    repository="iic/speech_eres2netv2_sv_zh-cn_16k-common",
    file="pretrained_eres2netv2.ckpt",
    revision="v1.0.1",
)
MOCKINGJAY = Published(
    repository="s3prl/mockingjay",
    file="mockingjay_logMelLinearLarge_T_AdamW_b32_500k_360hr_drop1/states-500000.ckpt",
)

ENCODERS = Registry[RegistryEntry]("encoder")
ENCODERS.add("campplus", Architecture(CAMPPLUS.find_checkpoint, "campplus", has_frames=False))
ENCODERS.add("eres2netv2", Architecture(ERES2NETV2.find_checkpoint, "eres2netv2", has_frames=False))
ENCODERS.add("mockingjay", Architecture(MOCKINGJAY.find_checkpoint, "mockingjay", has_frames=True))
ENCODERS.add("logmel", Architecture(get_empty_checkpoint, "features", has_frames=True))
# Any other name is a Hugging Face id or a directory.
WAV2VEC2 = Architecture(hugging_face.find_checkpoint, "wav2vec2", has_frames=True)


def is_centred(record: EncoderRecord | None) -> bool:
    """Return whether `record` is of an encoder known to give unrelated voices a cosine near 0."""
    entry = ENCODERS.get(record.name) if record else None
    return isinstance(entry, Architecture) and not entry.has_frames


def is_pooled(record: EncoderRecord | None) -> bool:
    """Return whether the embeddings of `record` are known to be averages of frame features."""
    if record is None:
        return False
    if record.frames or record.layers:
        return True
    entry = ENCODERS.get(record.name)
    if entry is not None and entry.has_frames:
        return True
    return any(map(is_pooled, record.parts or ()))


def uses_precision(record: EncoderRecord) -> bool:
    """Return whether `record` includes a built-in network, to which `precision` applies."""
    if record.parts:
        return any(map(uses_precision, record.parts))
    return not record.probe and not record.name.lower().endswith(".onnx")
