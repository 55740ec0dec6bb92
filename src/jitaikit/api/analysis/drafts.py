"""The public function `init` and its result."""

from dataclasses import dataclass
from pathlib import Path

from jitaikit.api.arguments import coerce_arguments
from jitaikit.api.results import Result, record_inputs
from jitaikit.io.drafts.study_file import draft_study
from jitaikit.io.tables import TableSource


@dataclass(frozen=True)
class StudyDraft(Result):
    """The result of `init`: a draft study file, which `save` writes as a single file.

    Attributes
    ----------
    text : str
        The draft, in TOML. CHECK marks each inferred setting to verify, and TODO each setting that
        could not be inferred.
    """

    text: str
    is_directory = False

    def summary(self) -> str:
        """Return the text of the draft."""
        return self.text

    def write(self, path: Path) -> None:
        """Write the draft to the staging file `path`."""
        path.write_text(self.text, encoding="utf-8")


@coerce_arguments
@record_inputs
def init(log: TableSource, *, sheet: str | None = None, encoding: str | None = None) -> StudyDraft:
    """Draft a commented study file from the columns of a log.

    Parameters
    ----------
    log : str, Path or DataFrame
        Trial log, with one row per decision. ``docs/logs.md`` lists the file formats.
    sheet : str, optional
        Name of the worksheet in a workbook, or of the data frame in an R file. The default is the
        longest.
    encoding : str, optional
        Encoding of a text file, such as "cp1252". The default is UTF-8.

    Returns
    -------
    StudyDraft
        The draft. Review its lines marked CHECK and TODO before using it.

    Raises
    ------
    InputError
        If the log cannot be read.
    """
    return StudyDraft(draft_study(log, sheet, encoding))
