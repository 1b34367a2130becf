"""The settings of a wav2vec 2.0, HuBERT or WavLM checkpoint, read through `transformers`."""

import json
import logging
import math
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from rpl_jax.core.progress import mute_logger
from rpl_jax.core.reading import translate_read_errors
from rpl_jax.errors import InputError

PREPROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
# The settings that are implemented for these values only.
SUPPORTED_VALUES = {
    "model_type": ("wav2vec2", "hubert", "wavlm"),
    "feat_extract_norm": ("group", "layer"),
    "feat_extract_activation": ("gelu",),
    "hidden_act": ("gelu",),
    "adapter_attn_dim": (None,),
    "sampling_rate": (16_000,),
}
# The settings that change the output and that the weights' names and shapes do not imply. Tables
# and models store them, so a change to this list needs a migration.
RECORDED_SETTINGS = (
    "do_normalize",
    "do_stable_layer_norm",
    "layer_norm_eps",
    "num_attention_heads",
    "conv_stride",
    "max_bucket_distance",
    "tdnn_dilation",
)


@dataclass(frozen=True, eq=False)
class Wav2Vec2Config:
    """The model's and the preprocessor's settings, as attributes. A missing setting is None."""

    settings: dict[str, object]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "settings":
            raise AttributeError(name)
        return self.settings.get(name)

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Read `config.json` and any preprocessor config in `directory`."""
        transformers = import_transformers()
        with translate_read_errors(directory / "config.json", "a model's config"):
            model = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
        preprocessor = transformers.Wav2Vec2FeatureExtractor()
        if any((directory / name).exists() for name in PREPROCESSOR_FILES):
            path = directory / PREPROCESSOR_FILES[0]
            with translate_read_errors(path, "a preprocessor's config"):
                preprocessor = preprocessor.from_pretrained(directory)
        settings = model.to_dict() | preprocessor.to_dict()
        for name, supported in SUPPORTED_VALUES.items():
            value = settings.get(name)
            if value not in supported:
                choices = " or ".join(map(repr, supported))
                raise InputError(f"{directory}: {name} is {value!r}, but must be {choices}")
        return cls(settings)

    def describe_settings(self) -> str:
        """Return the `RECORDED_SETTINGS` that this model has, as text."""
        values = {name: self.settings.get(name) for name in RECORDED_SETTINGS}
        return " ".join(
            f"{name}={json.dumps(value, separators=(',', ':'))}"
            for name, value in values.items()
            if value is not None
        )

    @property
    def hop(self) -> int:
        """The number of samples between the starts of consecutive frames."""
        return math.prod(self.conv_stride)

    @property
    def receptive_field(self) -> int:
        """The number of samples that one frame depends on."""
        return 1 + sum(
            (kernel_size - 1) * math.prod(self.conv_stride[:index])
            for index, kernel_size in enumerate(self.conv_kernel)
        )

    @property
    def has_group_norm(self) -> bool:
        """Whether the convolutions have one group norm instead of a layer norm each."""
        return self.feat_extract_norm == "group"

    @property
    def has_xvector(self) -> bool:
        """Whether the checkpoint has an x-vector head."""
        return any(name.endswith("ForXVector") for name in self.architectures or ())

    @property
    def tdnn_context(self) -> int:
        """The number of frames that the x-vector head's unpadded convolutions consume."""
        layers = zip(self.tdnn_kernel, self.tdnn_dilation, strict=True)
        return sum((kernel_size - 1) * dilation for kernel_size, dilation in layers)

    @property
    def min_samples(self) -> int:
        """The number of samples for two output frames, which a standard deviation needs."""
        context = self.tdnn_context if self.has_xvector else 0
        return self.receptive_field + self.hop * (1 + context)


def import_transformers() -> ModuleType:
    """Import `transformers`, which takes a second, without its warning that PyTorch is missing."""
    with mute_logger(logging.getLogger("transformers")):
        import transformers
    return transformers
