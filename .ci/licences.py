"""Fail if an installed package is not open source, or is copyleft and not listed in the manual.

python .ci/licences.py [SITE_PACKAGES_DIRECTORY...]
"""

import re
import sys
from importlib.metadata import Distribution, distributions
from pathlib import Path

MANUAL_PAGE = Path(__file__).parents[1] / "docs" / "architecture.md"
OPEN_SOURCE_LICENSE = re.compile(
    r"OSI Approved|\b(MIT|0?BSD|Apache|ISC|MPL|PSF|L?GPL|Zlib|BSL-1|CC0|AFL|CNRI|Unlicense)\b"
)
RESTRICTIVE_TERMS = re.compile(
    r"proprietary|LicenseRef|non-?commercial|CC-BY-N|(for|software) evaluation"
    r"|research (use|purposes) only",
    re.IGNORECASE,
)
LICENSE_FILE = re.compile(r"[^/]+-info/(licenses/)?(LICEN[CS]E|COPYING)[^/]*")
COPYLEFT_LIBRARY = re.compile(r"lib(avcodec|x26[45]|sndfile|gfortran|quadmath|gomp|espeak).*\.so")


def read_license_headers(package: Distribution) -> list[str]:
    """Return the first 400 characters of each license file of `package`."""
    return [
        Path(str(file.locate())).read_text("latin-1")[:400]
        for file in package.files or []
        if LICENSE_FILE.fullmatch(file.as_posix())
    ]


def list_declared_licenses(package: Distribution, headers: list[str]) -> list[str]:
    """Return the licenses that apply to `package`, from its metadata or else from `headers`."""
    metadata = package.metadata
    if expression := metadata.get("License-Expression"):
        return expression.split(" AND ")
    classifiers = [line for line in metadata.get_all("Classifier", []) if "License" in line]
    declaration = " ".join([*classifiers, metadata.get("License", "")[:100]]).strip()
    titles = [header.strip().partition("\n")[0] for header in headers]
    return [declaration or " ".join(titles).strip()]


def check_license(package: Distribution, manual_section: str) -> str | None:
    """Return an error message for `package`, or None if its license is acceptable."""
    headers = read_license_headers(package)
    licenses = list_declared_licenses(package, headers)
    declaration = " AND ".join(licenses)
    # The metadata may omit a restriction that the license file states.
    is_restricted = any(map(RESTRICTIVE_TERMS.search, [declaration, *headers]))
    if is_restricted or not all(map(OPEN_SOURCE_LICENSE.search, licenses)):
        return f"{package.name}: is not known to be open source ({declaration or 'no license'})"
    bundles_copyleft = any(COPYLEFT_LIBRARY.match(file.name) for file in package.files or [])
    if ("GPL" in declaration or bundles_copyleft) and f"`{package.name}`" not in manual_section:
        return f"{package.name}: is or bundles GPL or LGPL code; list it in {MANUAL_PAGE.name}"
    return None


if __name__ == "__main__":
    section = MANUAL_PAGE.read_text("utf-8").partition("## Licenses")[2]
    packages = distributions(path=sys.argv[1:] or sys.path)
    messages = [check_license(package, section) for package in packages]
    sys.exit("\n".join(filter(None, messages)) or 0)
