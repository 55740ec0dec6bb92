import csv
import gzip
import zipfile

import pandas as pd
import pytest

from jitaikit.errors import InputError
from jitaikit.io.logs.reader import compute_log_hash
from jitaikit.io.tables import read_table
from jitaikit.utils import limits


def write_workbook(frame, path):
    with pd.ExcelWriter(path) as workbook:
        pd.DataFrame({"Notes": ["id", "made up"]}).to_excel(
            workbook, sheet_name="About", index=False
        )
        frame.to_excel(workbook, sheet_name="Log", startrow=2, startcol=1, index=False)


def make_readstat_writer(function_name):
    def write_file(frame, path):
        getattr(pytest.importorskip("pyreadstat"), function_name)(frame, path)

    return write_file


def write_r_data(frame, path):
    rdata = pytest.importorskip("rdata")
    frame = frame.astype({"when": str}).astype({"id": object, "when": object})
    if path.suffix == ".rds":
        rdata.write_rds(path, frame)
    else:
        rdata.write_rda(path, {"other": frame[["id"]], "log": frame})


def write_zip(frame, path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("export/log.parquet", frame.to_parquet())
        archive.writestr("export/README.txt", "Made up.")
        archive.writestr("__MACOSX/export/._log.parquet", "")


WRITERS = {
    "default.csv": lambda frame, path: frame.to_csv(path),
    "tabs.TXT": lambda frame, path: frame.to_csv(path, sep="\t", na_rep="NA", index=False),
    "spaces.dat": lambda frame, path: frame.to_csv(path, sep=" ", na_rep=".", index=False),
    "german.csv": lambda frame, path: frame.to_csv(
        path, sep=";", decimal=",", date_format="%d.%m.%Y %H:%M", encoding="utf-8-sig"
    ),
    "american.csv": lambda frame, path: frame.to_csv(path, date_format="%m/%d/%Y %I:%M %p"),
    "sas.csv": lambda frame, path: frame.to_csv(path, date_format="%d%b%Y:%H:%M:%S", na_rep="."),
    "text_flags.csv": lambda frame, path: frame.assign(
        avail=frame.avail == 1, send=frame.send.map({0: "no", 1: " Yes"})
    ).to_csv(path, header=[f" {name.upper()} " for name in frame], lineterminator="\r\n"),
    "titled.csv": lambda frame, path: path.write_text(
        f'Export, "final\nby: somebody\n\n{frame.to_csv(index=False)}\n,,,\n# the end'
    ),
    "unused_columns.csv": lambda frame, path: pd.concat(
        [frame, *[pd.DataFrame({"x": ['a,"b"\nc', "1,5", "inf", "=1"] * 2})] * 2], axis=1
    ).to_csv(path),
    "windows.csv": lambda frame, path: frame.assign(**{"r\xe9ponse": "\u2019\xe9"}).to_csv(
        path, encoding="cp1252", lineterminator="\r\n"
    ),
    "long.csv": lambda frame, path: frame.assign(x=["{}"] * 7 + ["x" * 300_000]).to_csv(path),
    "comment.csv": lambda frame, path: path.write_text(
        frame.to_csv(index=False).replace("\n010", "\n# sent, by, us\n# a,b,c,d,e,f,g,h\n010", 1)
    ),
    "concatenated.csv": lambda frame, path: path.write_text(
        "".join("\ufeff" + part.to_csv(index=False) for part in (frame[:4], frame[4:])) + "\x1a"
    ),
    "hashes.csv": lambda frame, path: frame.set_axis(["# of steps low", "###"] * 4).to_csv(path),
    "unnamed.csv": lambda frame, path: frame.assign(**{"": ["a note", *[""] * 7]}).to_csv(path),
    "quote.tsv": lambda frame, path: frame.assign(
        note=["", '"I walked', "", "", 'all day"', *"abc"]
    ).to_csv(path, sep="\t", quoting=csv.QUOTE_NONE, quotechar="'"),
    "unclosed.csv": lambda frame, path: frame.assign(note=[*"abcdef", '"I', ""]).to_csv(
        path, quoting=csv.QUOTE_NONE, quotechar="'"
    ),
    "padded.csv": lambda frame, path: path.write_text(
        frame.to_csv(quoting=csv.QUOTE_NONNUMERIC, index=False).replace(",", ", ")
    ),
    "aligned.txt": lambda frame, path: path.write_text(
        frame.assign(when=frame.when.dt.date).to_string(index=False)
    ),
    "log.csv.gz": lambda frame, path: frame.to_csv(path),
    "log.csv.xz": lambda frame, path: frame.to_csv(path),
    "log.zip": write_zip,
    "log.parquet": lambda frame, path: frame.set_index("id").to_parquet(path),
    "log.xlsx": write_workbook,
    "log.dta": make_readstat_writer("write_dta"),
    "log.sav": make_readstat_writer("write_sav"),
    "log.xpt": make_readstat_writer("write_xport"),
    "log.rds": write_r_data,
    "log.RData": write_r_data,
}


@pytest.mark.parametrize("file_name", WRITERS)
def test_log_is_invariant_to_file_format(file_name, frame, read_example_log, tmp_path):
    WRITERS[file_name](frame, tmp_path / file_name)
    log = read_example_log(tmp_path / file_name)
    assert log.participants == ("002", "010")
    assert compute_log_hash(log) == compute_log_hash(read_example_log(frame))


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet", ".sav", ".dta", ".sas7bdat", ".rds"])
def test_read_table_rejects_corrupt_file(suffix, tmp_path):
    (path := tmp_path / f"log{suffix}").write_text("a,b\n1,2\n")
    with pytest.raises(InputError, match=rf"as a \{suffix}"):
        read_table(path)


def test_read_table_rejects_oversized_file(tmp_path):
    with (path := tmp_path / "log.csv").open("wb") as file:
        file.truncate(limits.MAX_LOG_BYTES + 1)
    with pytest.raises(InputError, match=f"bytes.*{limits.MAX_LOG_BYTES:,}"):
        read_table(path)


def test_archive_requires_unique_entry_within_size_limit(
    frame, read_example_log, tmp_path, monkeypatch
):
    with zipfile.ZipFile(path := tmp_path / "logs.zip", "w") as archive:
        archive.writestr("old.txt", frame.to_csv())
        archive.writestr("new.csv", frame[:4].to_csv())
    with pytest.raises(InputError, match=r"'old.txt', 'new.csv'.*`sheet`"):
        read_example_log(path)
    assert read_example_log(path, sheet="new.csv").participants == ("002",)
    (path := tmp_path / "log.gz").write_bytes(gzip.compress(b"a,b\n" * 1000))
    monkeypatch.setattr(limits, "MAX_LOG_BYTES", 1000)
    with pytest.raises(InputError, match=r"4,000 bytes.*1,000"):
        read_table(path)
