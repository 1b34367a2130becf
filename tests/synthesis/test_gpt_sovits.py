import io
import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import soundfile
from click.testing import CliRunner
from voices import RATE, save_audio, synthesize_voice

from rpl_jax import AudioArray, Clips, InputError, as_clips
from rpl_jax.cli.main import main
from rpl_jax.synthesis import clone_voices


def encode_wav(samples):
    file = io.BytesIO()
    soundfile.write(file, samples, 32_000, format="WAV")
    return file.getvalue()


class MockServerHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests.append({"route": self.path, **json.loads(body)})
        if self.server.response is None:
            self.server.finished.wait(10)
            return
        status, content, missing_byte_count = self.server.response
        self.send_response(status)
        self.send_header("Content-Length", len(content) + missing_byte_count)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), MockServerHandler) as server:
        server.requests = []
        server.finished = threading.Event()
        server.response = (200, encode_wav(synthesize_voice()), 0)
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.finished.set()
        server.shutdown()


@pytest.fixture
def reference_directory(tmp_path):
    waveform = synthesize_voice(seconds=3)
    for name in ("ann/0", "ann/1", "bo/0", "bo/1"):
        save_audio(tmp_path / f"real/{name}.wav", waveform)
    return tmp_path / "real"


def test_requests_are_deterministic_and_clips_are_labelled(server, reference_directory):
    (reference_directory / "ann/1.txt").write_text("你好\n", "utf-8")
    clips = clone_voices(reference_directory, server.url, clips=3, reference_language="zh")
    assert clips.speakers.tolist() == ["bo"] * 3 + ["ann"] * 3
    assert len(clips.audio[0].decode()) == RATE // 2
    first, second, third = server.requests[:3]
    assert first["route"] == "/tts"
    assert first["text_lang"] == "en"
    assert first["prompt_lang"] == "zh"
    assert (
        first["ref_audio_path"] == third["ref_audio_path"] == str(reference_directory / "bo/0.wav")
    )
    assert [request["prompt_text"] for request in server.requests] == [""] * 3 + ["你好"] * 3
    assert len({first["text"], second["text"], third["text"]}) == 3
    clone_voices(reference_directory, server.url, clips=3, reference_language="zh")
    assert server.requests[:6] == server.requests[6:]


def test_the_clone_command_writes_a_directory(server, reference_directory, tmp_path):
    (tmp_path / "texts.txt").write_bytes("Hello.\r\n\r\n".encode("utf-8-sig"))
    flags = ["--server", server.url, "--server-folder", "/mnt/refs", "--clips", "2"]
    files = [
        str(reference_directory),
        "--texts",
        str(tmp_path / "texts.txt"),
        "-o",
        str(tmp_path / "out"),
    ]
    assert CliRunner().invoke(main, ["synthesize", "clone", *flags, *files]).exit_code == 0
    assert as_clips(tmp_path / "out").speakers.tolist() == ["ann", "ann", "bo", "bo"]
    assert server.requests[1]["ref_audio_path"] == "/mnt/refs/ann/1.wav"
    assert {request["text"] for request in server.requests} == {"Hello."}


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (
            (400, b'{"message": "tts failed", "Exception": "too\\nshort"}', 0),
            r"returned HTTP 400 for .*0\.wav: tts failed: too short .*need its transcript",
        ),
        ((500, b"<html>", 0), "returned HTTP 500 .*Internal Server Error"),
        ((200, b"<html>", 0), "cannot be read as audio"),
        ((200, encode_wav(np.zeros(RATE)), 0), "silence"),
        ((200, encode_wav(synthesize_voice()), 100), "no complete response"),
        (None, r"timed out after 0\.2 s"),
    ],
    ids=["client error", "server error", "not audio", "silence", "truncated", "timeout"],
)
def test_a_failed_request_raises_immediately(server, reference_directory, response, message):
    server.response = response
    with pytest.raises(InputError, match=f"^{server.url}/tts: .*{message}"):
        clone_voices(reference_directory, server.url, timeout=10 if response else 0.2)
    assert len(server.requests) <= 1


def test_a_refused_connection_is_reported(reference_directory):
    # The port is bound by this test but does not listen.
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match=r"api_v2\.py running"):
            clone_voices(reference_directory, f"http://127.0.0.1:{bound_socket.getsockname()[1]}")


def test_references_must_be_files(server, reference_directory):
    with pytest.raises(InputError, match="needs a whole file"):
        clone_voices(Clips([AudioArray(synthesize_voice(), RATE)], ["ann"]), server.url)
    with pytest.raises(InputError, match="must start with http"):
        clone_voices(reference_directory, server.url.removeprefix("http://"))


def test_references_are_validated_before_the_first_request(server, reference_directory):
    for name, seconds in {"ann/0": 2.9, "bo/0": 10.1, "cy/0": 1}.items():
        save_audio(reference_directory / f"{name}.wav", synthesize_voice(seconds=seconds))
    with pytest.raises(InputError, match="'cy' has no clip of 3 to 10 s"):
        clone_voices(reference_directory, server.url)
    assert not server.requests
    shutil.rmtree(reference_directory / "cy")
    clone_voices(reference_directory, server.url, clips=2)
    assert {request["ref_audio_path"][-5:] for request in server.requests} == {"1.wav"}
