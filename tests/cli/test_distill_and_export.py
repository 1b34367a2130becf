import json

import numpy as np

import rpl_jax


def test_distill_updates_the_model_and_export_writes_its_thresholds(rpl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    targets, negatives, test = rpl_jax.simulated_speakers(dimension=24, negatives=20, test_clips=1)
    rpl_jax.enroll(targets, negatives, seeds=3, audit=False).save("model")
    settings = "--set widths=[16] --set mixtures=1000 --set steps=300 --set batch_size=64"
    assert "distilled recipe, 1 of 1" in rpl(f"distill model {settings}").stdout
    assert "already distilled" in rpl("distill model", status=1).stderr

    rpl_jax.write_table(test, "test.npz")
    metrics = json.loads(rpl("evaluate model test.npz --json").stdout)
    assert metrics["misses"] == rpl_jax.load("model").evaluate(test).misses

    rpl("export model -o scorer.npz")
    thresholds = rpl_jax.load("model").thresholds
    assert np.load("scorer.npz")["thresholds"].tolist() == list(thresholds.values())
    assert "--overwrite" in rpl("export model -o scorer.npz", status=1).stderr
    rpl("export model -o scorer.npz --overwrite")
