import json

import numpy as np
import pytest
from click.testing import CliRunner

import rpl_jax
from rpl_jax import Finding, InputError, RplWarning, Table
from rpl_jax.cli.main import main
from rpl_jax.recipes import Paper
from rpl_jax.system.enrollment.audit import audit_clips

# Each finding is also a warning. The tests assert on the findings themselves.
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(left out clip|kept clips|kept every clip|sound like one person):rpl_jax.RplWarning"
)
ALLOW_WEAK_THRESHOLD = pytest.mark.filterwarnings(
    "ignore:.*too few or too alike:rpl_jax.RplWarning"
)
RANDOM = np.random.default_rng(0)
VOICES = RANDOM.normal(size=(30, 1, 192)) + 0.65 * RANDOM.normal(size=(30, 12, 192))


def make_clips(name, voice, takes=range(4), seconds=2):
    ids = [f"{voice}-{take}.wav" for take in takes]
    rows = VOICES[voice, list(takes)]
    speech_seconds = [seconds] * len(ids)
    return Table(
        rows,
        [name] * len(ids),
        ids=ids,
        speech_seconds=speech_seconds,
        encoder={"name": "campplus"},
    )


CLEAN = [make_clips("ann", 0), make_clips("bo", 1), make_clips("cy", 2)]


def enroll_tables(*tables, **options):
    return rpl_jax.enroll(list(tables), seeds=1, **options)


def run_cli(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


@pytest.fixture(scope="module")
def model():
    return enroll_tables(*CLEAN)


@pytest.mark.filterwarnings("error")
def test_a_clean_enrolment_is_unchanged():
    model = enroll_tables(*CLEAN)
    assert (model.findings, len(model.enrolment.targets)) == ((), 12)


@pytest.mark.parametrize(
    ("bad_clips", "finding"),
    [
        (make_clips("bo", 9, [0], seconds=0), Finding("no_speech", "bo", "9-0.wav")),
        (make_clips("bo", 9, [0]), Finding("other_voice", "bo", "9-0.wav")),
        (make_clips("bo", 0, [7]), Finding("other_voice", "bo", "0-7.wav")),
        (
            make_clips("bo", 1, [2]).replace(ids=["copy"]),
            Finding("repeat", "bo", "copy", "1-2.wav"),
        ),
    ],
    ids=["no speech", "an impostor", "another target", "a copy"],
)
def test_a_bad_clip_is_reported_and_does_not_affect_the_model(model, bad_clips, finding):
    with pytest.warns(RplWarning, match=f"left out clip {finding.clip} of 'bo'"):
        audited = enroll_tables(*CLEAN, bad_clips)
    assert audited.findings == (finding,)
    assert audited.threshold == model.threshold
    assert np.array_equal(audited.scores(VOICES[:, 11]), model.scores(VOICES[:, 11]))
    added = model.add([make_clips("ann", 0, [5]), bad_clips])
    assert (added.findings, len(added.enrolment.targets)) == ((finding,), 13)


@pytest.mark.parametrize("other_targets", [[], CLEAN[1:]], ids=["one target", "three targets"])
@pytest.mark.parametrize(("majority_count", "outlier_count"), [(2, 1), (3, 2), (7, 5)])
def test_the_majority_voice_is_kept(other_targets, majority_count, outlier_count):
    model = enroll_tables(
        make_clips("ann", 9, range(outlier_count)),
        make_clips("ann", 0, range(majority_count)),
        *other_targets,
    )
    assert [finding.clip for finding in model.findings] == [
        f"9-{index}.wav" for index in range(outlier_count)
    ]
    assert model.identify(VOICES[[0, 9], 11]).names == ["ann", None]


@pytest.mark.parametrize("take_count", [1, 3])
@ALLOW_WEAK_THRESHOLD
def test_a_speaker_with_inconsistent_clips_is_kept_and_reported(model, take_count):
    mixed_clips = [make_clips("di", voice, range(take_count)) for voice in range(10, 30)]
    for audited in enroll_tables(*CLEAN, *mixed_clips), model.add(mixed_clips):
        assert audited.findings == (Finding("unlike_clips", "di"),)
        assert len(audited.enrolment.targets) == 12 + 20 * take_count
    with pytest.raises(InputError, match=r"nothing is left to enrol.*no speech.*--no-audit"):
        model.add(make_clips("di", 9, [0], seconds=0))


def test_both_aliases_verify_and_removing_one_warns():
    model = enroll_tables(*CLEAN, make_clips("anne", 0, range(4, 8)))
    voice = VOICES[0, 8:]
    accepted = {
        name: [decision.accepted for decision in model.verify(voice, name)]
        for name in model.speakers
    }
    assert accepted == {"ann": [True] * 4, "anne": [True] * 4, "bo": [False] * 4, "cy": [False] * 4}
    with pytest.warns(RplWarning, match="the voice of 'anne' is still enrolled, as 'ann'"):
        model.remove("anne")


@pytest.mark.parametrize("task", ["emotion", "farfield", "calls"])
def test_mixed_conditions_drop_no_speaker_and_rarely_report_an_alias(real_data, task):
    random = np.random.default_rng(1)
    has_alias = []
    corpus = rpl_jax.as_splits(real_data / "tasks" / f"{task}.npz")[0].test
    names, counts = np.unique(corpus.speakers, return_counts=True)
    for _ in range(200):
        speakers = random.choice(names[counts >= 4], 5, replace=False)
        rows = [
            random.permutation(np.flatnonzero(corpus.speakers == name))[:4] for name in speakers
        ]
        table = corpus[np.concatenate(rows)]
        is_kept, findings = audit_clips(table)
        assert set(table.speakers[is_kept]) == set(speakers)
        has_alias.append(any(finding.kind == "same_voice" for finding in findings))
    assert np.mean(has_alias) < 0.05


@pytest.mark.parametrize("task", ["emotion", "farfield", "calls"])
def test_a_second_name_from_other_conditions_is_reported_unlike_an_impostor(task_split, task):
    random = np.random.default_rng(0)
    reports = []
    for split in range(10):
        targets, test, _ = task_split(task, split)
        for speaker in np.unique(test.speakers):
            rows = random.permutation(np.flatnonzero(test.speakers == speaker))[:5]
            _, findings = audit_clips(test[rows].replace(speakers=["new"] * len(rows)), targets)
            is_reported = any(finding.kind == "same_voice" for finding in findings)
            reports.append([speaker in targets.speakers, is_reported])
    is_target, is_reported = np.transpose(reports)
    assert is_reported[is_target].mean() >= 0.8
    assert is_reported[~is_target].mean() < 0.02


def test_an_impostor_clip_in_a_telephone_enrolment_is_excluded(real_data):
    random = np.random.default_rng(0)
    is_excluded = []
    # `task_split` omits the bandwidths, which identify the telephone channel.
    for targets, _, test in rpl_jax.as_splits(real_data / "tasks" / "calls.npz"):
        impostors = test[~np.isin(test.speakers, targets.speakers)]
        for speaker in np.unique(targets.speakers).repeat(4):
            injected = impostors[random.integers(len(impostors))].replace(speakers=[speaker])
            is_kept, _ = audit_clips(rpl_jax.as_table([targets, injected]))
            is_excluded.append(not is_kept[-1])
    assert np.mean(is_excluded) >= 0.9


def test_two_clips_that_disagree_are_kept_and_reported():
    model = enroll_tables(*CLEAN, make_clips("di", 3, [0]), make_clips("di", 9, [0]))
    assert model.findings == (Finding("unlike_pair", "di", "3-0.wav", "9-0.wav"),)
    assert len(model.enrolment.targets) == 14


def test_added_clips_never_override_enrolled_clips(model):
    added = model.add([make_clips("ann", 9, range(10)), make_clips("ann", 0, [5])])
    assert [finding.kind for finding in added.findings] == ["other_voice"] * 10
    assert added.identify(VOICES[[0, 9], 11]).names == ["ann", None]


def test_the_same_clips_added_twice_count_once(model):
    rounded = CLEAN[0].replace(embeddings=CLEAN[0].embeddings.astype(np.float16))
    updated = model.add(rounded).add(rounded)
    assert (len(updated.enrolment.targets), len(updated.findings)) == (12, 4)
    assert len(model.add([rounded, make_clips("ann", 9, [0], seconds=0)]).enrolment.targets) == 12


@pytest.mark.parametrize("takes", [range(4), range(4, 8), [4]], ids=["copied", "other", "one"])
@pytest.mark.parametrize("target_count", [1, 2, 3])
def test_an_alias_is_reported_and_no_target_is_rejected(target_count, takes):
    before = enroll_tables(*CLEAN[:target_count])
    alias_clips = make_clips("anne", 0, takes)
    for after in before.add(alias_clips), enroll_tables(*CLEAN[:target_count], alias_clips):
        assert after.findings == (Finding("same_voice", "ann", other="anne"),)
        names = after.identify(VOICES[:target_count, 8:].reshape(-1, 192)).names
        assert set(names[:4]) <= {"ann", "anne"}
        assert names[4:] == np.repeat(before.speakers[1:], 4).tolist()
        with pytest.warns(RplWarning, match="the voice of 'anne' is still enrolled, as 'ann'"):
            assert after.remove("anne").findings == ()


@ALLOW_WEAK_THRESHOLD
def test_a_flag_and_the_other_recipes_keep_every_clip(model):
    bad_clips = [make_clips("bo", 9, [0]), make_clips("bo", 8, [0], seconds=0), CLEAN[0]]
    for options in {"audit": False}, {"recipe": "cosine"}, {"recipe": Paper(epochs=1)}:
        unaudited = enroll_tables(*CLEAN, *bad_clips, **options)
        assert (unaudited.findings, len(unaudited.enrolment.targets)) == ((), 18)
    assert len(model.add(bad_clips, audit=False).enrolment.targets) == 18
    assert len(model.cosine_baseline().add(bad_clips).enrolment.targets) == 18
    assert (
        len(enroll_tables(*CLEAN, *bad_clips, recipe="cosine", audit=True).enrolment.targets) == 12
    )


def test_a_clip_near_enrolled_non_speech_is_rejected():
    unaudited = enroll_tables(
        *CLEAN, make_clips("di", 9, [0], seconds=0), make_clips("di", 3, [0]), recipe="cosine"
    )
    test = rpl_jax.as_table([make_clips("x", 9, [1]), make_clips("x", 3, [1])])
    assert (unaudited.scores(test)[:, 3] > unaudited.threshold).all()
    assert unaudited.identify(test).reasons == ["unlike the enrolment", None]


def test_a_sweep_does_not_audit():
    mislabelled = rpl_jax.as_table([*CLEAN, make_clips("bo", 9, range(3))])
    test = rpl_jax.as_table([make_clips("bo", 1, range(8, 12)), make_clips("di", 9, range(8, 12))])
    rows = rpl_jax.sweep([(mislabelled, None, test)], seeds=1).rows
    assert rows[0]["false_accepts"] == 1
    assert enroll_tables(mislabelled).evaluate(test).false_accepts == 0


def test_the_commands_print_store_and_remove_findings(tmp_path):
    model_path = tmp_path / "model"
    table_path = tmp_path / "a.npz"
    alias_path = tmp_path / "b.npz"
    rpl_jax.write_table(rpl_jax.as_table([*CLEAN, make_clips("bo", 9, [0])]), table_path)
    rpl_jax.write_table(make_clips("x", 0, range(4, 8)), alias_path)
    outlier_message = "left out clip 9-0.wav of 'bo'"
    assert (
        f"{table_path}: {outlier_message}"
        in run_cli("enroll", table_path, "-o", model_path, "--seeds=1").stderr
    )
    alias_message = "'ann' and 'anne' sound like one person"
    assert alias_message in run_cli("add", model_path, alias_path, "--name=anne").stderr
    info_text = run_cli("info", model_path).stdout
    assert outlier_message in info_text
    assert alias_message in info_text
    run_cli("remove", model_path, "bo")
    findings = json.loads(run_cli("info", model_path, "--json").stdout)["findings"]
    assert findings == [{"kind": "same_voice", "speaker": "ann", "clip": None, "other": "anne"}]
    run_cli("add", model_path, table_path, "--no-audit")
    assert json.loads(run_cli("info", model_path, "--json").stdout)["speakers"]["ann"] == 8
    assert (
        "labelled with 3 speakers"
        in run_cli("add", model_path, table_path, "--name=di", status=1).stderr
    )


def test_testing_on_the_enrolment_is_reported_as_such(model, tmp_path):
    mixed = rpl_jax.as_table([CLEAN[0], make_clips("ann", 0, [9]), make_clips("di", 9)])
    with pytest.warns(RplWarning, match="4 of the 9 clips are the enrolment's own"):
        model.evaluate(mixed)
    model_path = tmp_path / "model"
    table_path = tmp_path / "test.npz"
    model.save(model_path)
    rpl_jax.write_table(mixed, table_path)
    assert "Not a fair test: 4 of the clips" in run_cli("evaluate", model_path, table_path).stdout
    assert (
        json.loads(run_cli("evaluate", model_path, table_path, "--json").stdout)["enrolment_clips"]
        == 4
    )


def test_a_rejection_gives_its_reason(model, tmp_path):
    cases = [(0, 2), (0, 0.5), (0, 0), (9, 2), (9, 0.5)]
    test = rpl_jax.as_table([make_clips("x", voice, [9], seconds) for voice, seconds in cases])
    reasons = [None, None, "no speech", "unknown voice", "too short to be sure"]
    decisions = model.identify(test)
    assert decisions.names == ["ann", "ann", None, None, None]
    assert [decision.reason for decision in decisions] == reasons
    assert [decisions[index].reason for index in range(5)] == reasons
    assert [decision.reason for decision in model.verify(test, "bo")] == [
        "another speaker"
    ] * 2 + reasons[2:]
    assert model.evaluate(test[2]).false_accepts == 0
    assert rpl_jax.measure(model, test[1:3]).figures()["false_accepts"] == 0.5
    model_path = tmp_path / "model"
    table_path = tmp_path / "test.npz"
    model.save(model_path)
    rpl_jax.write_table(test, table_path)
    lines = run_cli("identify", model_path, table_path).stdout.splitlines()
    assert "rejected: no speech" in lines[3]
    assert "rejected: too short to be sure" in lines[5]
    records = json.loads(run_cli("identify", model_path, table_path, "--json").stdout)
    assert [record["reason"] for record in records] == reasons


@pytest.mark.parametrize("task", ["voxceleb", "librispeech", "emotion", "farfield"])
def test_real_enrolments_are_kept_and_injected_impostors_are_detected(task_split, task):
    is_detected = []
    for split in range(10):
        targets, test, _ = task_split(task, split)
        impostors = test[~np.isin(test.speakers, targets.speakers)]
        injected = impostors[np.linspace(0, len(impostors) - 1, 5).astype(int)]
        injected = injected.replace(speakers=np.unique(targets.speakers))
        kept_ids = enroll_tables(
            targets, injected, recipe="cosine", audit=True
        ).enrolment.targets.ids
        assert np.isin(targets.ids, kept_ids).all()
        is_detected += (~np.isin(injected.ids, kept_ids)).tolist()
    assert np.mean(is_detected) >= 0.9
