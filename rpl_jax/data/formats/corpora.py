"""The directory layouts of well-known corpora."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from rpl_jax.data.clips import Clips

# Each pattern matches the end of a clip's path. `id` is the clip's name in the corpus's trials.
LAYOUTS = {
    "LibriSpeech": r"(?P<speaker>\d+)/(?P<session>\d+)/(?P<id>(?P=speaker)-(?P=session)-\d+)\.\w+",
    "VoxCeleb": r"(?P<id>(?P<speaker>id\d{5})/(?P<session>[\w-]{11})/\d{5}\.\w+)",
    "ESD": r"(?P<speaker>\d{4})/(?P<session>Neutral|Happy|Angry|Sad|Surprise)/"
    r"(?:(?:train|evaluation|test)/)?(?P<id>(?P=speaker)_\d{6})\.\w+",
    # Several devices record each utterance, so the utterance is the session: a split must not
    # separate its recordings.
    "3D-Speaker": r"(?P<id>(?P<speaker>3D_SPK_\d+)_(?P<session>\d+)"
    r"_Device\d+_Distance\d+_Dialect\d+)\.\w+",
    "RAVDESS": r"(?P<id>0[1-3]-0[12]-(?P<session>0[1-8])(?:-0[12]){3}-(?P<speaker>[0-2]\d))\.\w+",
}
EMOTIONS = ("neutral", "calm", "happy", "sad", "angry", "fearful", "disgust", "surprised")


class ClipLabels(NamedTuple):
    speaker: str
    session: str
    id: str


def parse_corpus_labels(
    paths: Sequence[str], *, max_unmatched: int = 0
) -> list[ClipLabels | None] | None:
    """Return the labels of `paths` if all but `max_unmatched` of them match one known layout.

    An unmatched path gets None. If no layout matches, the result is None.

    >>> parse_corpus_labels(["Actor_07/03-01-05-02-01-01-07.wav"])
    [ClipLabels(speaker='Actor_07', session='angry', id='03-01-05-02-01-01-07')]
    """
    for corpus, layout in LAYOUTS.items():
        pattern = re.compile(rf"(?:^|/){layout}$")
        if any(map(pattern.search, paths[: max_unmatched + 1])):
            matches = map(pattern.search, paths)
            labels = [_extract_labels(corpus, match) if match else None for match in matches]
            if labels.count(None) <= max_unmatched:
                return labels
    return None


def apply_corpus_labels(clips: Clips) -> Clips:
    """Relabel `clips` if all their ids match one known layout, or else return `clips` itself.

    >>> apply_corpus_labels(Clips(["dev-clean/84/121123/84-121123-0000.flac"])).speakers.tolist()
    ['84']
    """
    labels = parse_corpus_labels(clips.ids.tolist())
    if not labels:
        return clips
    speakers, sessions, ids = zip(*labels, strict=True)
    return clips.replace(speakers=speakers, sessions=sessions, ids=ids)


def _extract_labels(corpus: str, match: re.Match[str]) -> ClipLabels:
    speaker, session, clip_id = match.group("speaker", "session", "id")
    if corpus == "RAVDESS":
        return ClipLabels(f"Actor_{speaker}", EMOTIONS[int(session) - 1], clip_id)
    return ClipLabels(speaker, session, clip_id)
