import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / ".ci" / "licences.py"
MIT = "Classifier: License :: OSI Approved :: MIT License"
LGPL = "License-Expression: LGPL-2.1-or-later"
NOT_OPEN_SOURCE = "not known to be open source"


@pytest.mark.parametrize(
    ("name", "metadata", "license_text", "expected_error"),
    [
        ("example", MIT, "Permission is hereby granted", ""),
        ("soxr", LGPL, "", ""),
        ("example", LGPL, "", "list it in architecture.md"),
        ("example", "Summary: no license", "", NOT_OPEN_SOURCE),
        ("example", "License-Expression: MIT AND BUSL-1.1", "", NOT_OPEN_SOURCE),
        ("example", MIT, "SOFTWARE LICENSE AGREEMENT FOR EVALUATION", NOT_OPEN_SOURCE),
    ],
)
def test_license_check_rejects_closed_and_unlisted_copyleft_packages(
    tmp_path, name, metadata, license_text, expected_error
):
    dist_info = tmp_path / f"{name}-1.dist-info"
    dist_info.mkdir()
    (dist_info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n{metadata}\n")
    (dist_info / "LICENSE").write_text(license_text)
    (dist_info / "RECORD").write_text(f"{dist_info.name}/LICENSE,,\n")
    result = subprocess.run([sys.executable, SCRIPT, tmp_path], capture_output=True, text=True)
    assert result.returncode == (1 if expected_error else 0)
    assert expected_error in result.stderr
