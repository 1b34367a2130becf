"""The encoders in plain PyTorch, one clip at a time, as functions of a checkpoint's tensors."""

import math

import kaldi_native_fbank
import librosa
import numpy as np
import torch
import transformers
from torch.nn import functional

from benchmarks.pytorch_campplus import Layers, apply_campplus


def compute_filter_bank(waveform):
    """Return Kaldi's filter bank minus its mean, with shape (1, 1, bins, time)."""
    options = kaldi_native_fbank.FbankOptions()
    options.frame_opts.dither = 0
    options.mel_opts.num_bins = 80
    fbank = kaldi_native_fbank.OnlineFbank(options)
    fbank.accept_waveform(16_000, waveform.tolist())
    x = np.array([fbank.get_frame(index) for index in range(fbank.num_frames_ready)], np.float32)
    return torch.from_numpy(x - x.mean(axis=0)).T[None, None]


def run_campplus(tensors, waveform):
    return apply_campplus(tensors, compute_filter_bank(waveform))[0]


def run_eres2netv2(tensors, waveform):
    def fuse_features(layers, x, y):
        squeezed = layers.apply_conv_norm("local_att.0", "local_att.1", torch.cat([x, y], 1))
        squeezed = functional.silu(squeezed)
        attention = layers.apply_conv_norm("local_att.3", "local_att.4", squeezed).tanh()
        return x * (1 + attention) + y * (1 - attention)

    def apply_block(block, x, stride, has_gate):
        first, second = block.apply_conv_norm("conv1", "bn1", x, stride).clamp(0, 20).chunk(2, 1)
        first = block.apply_conv_norm("convs.0", "bns.0", first).clamp(0, 20)
        if has_gate:
            second = fuse_features(block / "fuse_models.0", first, second)
        else:
            second = first + second
        second = block.apply_conv_norm("convs.1", "bns.1", second).clamp(0, 20)
        y = block.apply_conv_norm("conv3", "bn3", torch.cat([first, second], 1))
        return (y + block.apply_shortcut(x, stride)).clamp(0, 20)

    network = Layers(tensors)
    x = network.apply_conv_norm("conv1", "bn1", compute_filter_bank(waveform)).relu()
    for stage_number, depth in enumerate((3, 4, 6, 3), start=1):
        stage_input = x
        for index in range(depth):
            stride = 2 if stage_number > 1 and index == 0 else 1
            block = network / f"layer{stage_number}.{index}"
            x = apply_block(block, x, stride, has_gate=stage_number > 2)
    downsampled = network.apply_conv("layer3_ds", stage_input, stride=2)
    x = fuse_features(network / "fuse34", x, downsampled).flatten(0, 2)
    return network.apply_linear("seg_1", torch.cat([x.mean(-1), (x.var(-1) + 1e-8).sqrt()]))


def run_mockingjay(checkpoint, waveform):
    """Return every hidden state, with shape (time, layers, width)."""
    network = Layers(checkpoint["Transformer"])
    config = checkpoint["Upstream_Config"]["transformer"]

    def apply_transformer_layer(layer, x):
        query, key, value = (
            layer.apply_linear(f"attention.self.{name}", x)
            .unflatten(1, (config["num_attention_heads"], -1))
            .transpose(0, 1)
            for name in ("query", "key", "value")
        )
        y = functional.scaled_dot_product_attention(query, key, value).transpose(0, 1).flatten(1)
        x = x + layer.apply_linear("attention.output.dense", y)
        x = layer.apply_layer_norm("attention.output.LayerNorm", x)
        y = functional.gelu(layer.apply_linear("intermediate.dense", x))
        return layer.apply_layer_norm("output.LayerNorm", x + layer.apply_linear("output.dense", y))

    def encode_chunk(x):
        x = network.apply_linear("input_representations.spec_transform", x)
        frame_count, width = x.shape
        angles = torch.arange(frame_count)[:, None] / 1e4 ** (torch.arange(0, width, 2) / width)
        x = x + torch.stack([angles.sin(), angles.cos()], -1).flatten(1)
        states = [network.apply_layer_norm("input_representations.LayerNorm", x)]
        for index in range(config["num_hidden_layers"]):
            states.append(apply_transformer_layer(network / f"encoder.layer.{index}", states[-1]))
        return torch.stack(states, 1)

    samples = torch.from_numpy(waveform)
    samples = samples * 10 ** (-25 / 20) / (samples.square().mean().sqrt() + 1e-10)
    spectra = torch.stft(samples, 400, 160, window=torch.hann_window(400), return_complex=True)
    filters = librosa.filters.mel(sr=16_000, n_fft=400, n_mels=80, htk=True, norm=None)
    features = (torch.from_numpy(filters) @ spectra.abs().square() + 1e-10).log().T
    features = (features - features.mean(0)) / (features.std(0) + 1e-10)
    chunks = features.chunk(math.ceil(len(features) / 500))
    return torch.cat([encode_chunk(chunk) for chunk in chunks])


def run_hugging_face(directory, waveform):
    """Return every hidden state that `transformers` computes, with shape (time, layers, width)."""
    model = transformers.AutoModel.from_pretrained(directory).eval()
    extractor = transformers.Wav2Vec2FeatureExtractor()
    inputs = extractor(waveform, sampling_rate=16_000, return_tensors="pt").input_values
    return torch.stack(model(inputs, output_hidden_states=True).hidden_states, 2)[0]


NETWORKS = {"campplus": run_campplus, "eres2netv2": run_eres2netv2, "mockingjay": run_mockingjay}
