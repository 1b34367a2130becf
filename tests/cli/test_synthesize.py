from voices import write_speaker_directory

from rpl_jax import as_clips, as_table


def test_generate_and_select_clips(rpl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_speaker_directory(tmp_path / "real")
    result = rpl("synthesize augment real --kinds noise,band -o copies")
    assert "clips: 8, speakers: 2" in result.stdout
    assert len(as_clips("copies")) == 8
    result = rpl("synthesize augment real -o copies --overwrite", status=1)
    assert "already exists" in result.stderr
    rpl("synthesize choose-clips copies --for real --encoder logmel -o best.npz")
    assert as_table("best.npz").speakers.tolist() == ["ann"] * 3 + ["bo"] * 3

    assert "speakers: 8" in rpl("synthesize speakers real --encoder logmel -o pseudo.npz").stdout
    rpl("synthesize choose-unknowns pseudo.npz --for best.npz --count 3 --max-cosine 1 -o few.npz")
    assert len(set(as_table("few.npz").speakers)) == 3
