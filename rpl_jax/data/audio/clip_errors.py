"""Collection of per-clip errors, so that a single run finds every unusable clip."""

from collections.abc import Callable

from rpl_jax.data.audio.waveform import Report
from rpl_jax.errors import InputError, warn


class ClipErrorCollector:
    """Collects the errors of unusable clips, so that the remaining clips are still processed.

    If `skip` is true, each error is passed to `report` instead of being raised.
    """

    def __init__(self, skip: bool, report: Report = warn) -> None:
        self.errors: list[str] = []
        self._skip = skip
        self._report = report

    def collect_errors[Result](
        self, function: Callable[..., Result], *arguments: object
    ) -> Result | None:
        """Return `function(*arguments)`, or record its `InputError` and return None."""
        try:
            return function(*arguments)
        except InputError as error:
            self.errors.append(str(error))
            return None

    def report_errors(self) -> None:
        """Clear the recorded errors, and raise the first or, with `skip`, report each of them."""
        errors = list(dict.fromkeys(self.errors))
        self.errors = []
        if errors and not self._skip:
            suffix = f"; {len(errors) - 1} more cannot be used" if len(errors) > 1 else ""
            raise InputError(f"{errors[0]}{suffix} (--skip-bad lists and skips such clips)")
        for error in errors:
            self._report(f"left out {error}")
