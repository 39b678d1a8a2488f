"""The same table, saved in the ways that people's tools save it."""

import bz2
import csv
import gzip
import io
import json
import lzma
import sys
import zipfile
from xml.sax.saxutils import escape

import pyarrow as pa
import pyarrow.parquet as pq

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


def delimited(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def json_lines(header, rows):
    return "".join(json.dumps(dict(zip(header, row, strict=True))) + "\n" for row in rows).encode()


def parquet(header, rows, **options):
    columns = {
        name: pa.array([row[n] for row in rows], pa.string()) for n, name in enumerate(header)
    }
    pq.write_table(pa.table(columns), file := io.BytesIO(), **options)
    return file.getvalue()


def workbook(*sheets):
    """Each sheet is a list of rows, or the XML of its rows."""
    schemas = "http://schemas.openxmlformats.org"
    relations = f"{schemas}/officeDocument/2006/relationships"

    def cell(place, value):
        if not isinstance(value, str):
            return f'<c r="{place}"><v>{value}</v></c>'
        text = escape(value).replace("\r", "_x000D_")
        return f'<c r="{place}" t="inlineStr"><is><t xml:space="preserve">{text}</t></is></c>'

    def links(targets):
        items = (
            f'<Relationship Id="r{n}" Type="{relations}/{kind}" Target="{target}"/>'
            for n, (kind, target) in enumerate(targets)
        )
        return f'<Relationships xmlns="{schemas}/package/2006/relationships">{"".join(items)}</Relationships>'  # noqa: E501

    numbers = range(len(sheets))
    names = "".join(f'<sheet name="S{n}" sheetId="{n + 1}" r:id="r{n}"/>' for n in numbers)
    parts = {
        "_rels/.rels": links([("officeDocument", "xl/workbook.xml")]),
        "xl/workbook.xml": f'<workbook xmlns:r="{relations}"><sheets>{names}</sheets></workbook>',
        "xl/_rels/workbook.xml.rels": links(("worksheet", f"worksheets/{n}.xml") for n in numbers),
    }
    for n, rows in enumerate(sheets):
        if not isinstance(rows, str):
            cells = (
                "".join(cell(f"{column}{r}", x) for column, x in zip("ABCDEF", row, strict=False))
                for r, row in enumerate(rows, 1)
            )
            rows = "".join(f"<row>{row}</row>" for row in cells)
        parts[f"xl/worksheets/{n}.xml"] = f"<worksheet><sheetData>{rows}</sheetData></worksheet>"
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, text in parts.items():
            archive.writestr(zipfile.ZipInfo(name), text)
    return file.getvalue()


def sheet(header, rows, **dialect):
    """With a title, empty rows, a column of notes, and headers that were typed by hand."""
    blank = [""] * (len(header) + 1)
    typed = ["Notes", *(f" {name.title()} " for name in header)]
    body = [["", *row] for row in rows]
    return delimited(
        [["Our data, 2024", *blank[1:]], blank, typed, *body[:1], blank, *body[1:], blank],
        **dialect,
    )


# By file name, from a header and rows to bytes.
WAYS = {
    "plain.csv": lambda h, r: delimited([h, *r]).encode(),
    "all quoted.CSV": lambda h, r: delimited([h, *r], quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "excel.csv": lambda h, r: sheet(h, r, delimiter=";").encode("utf-8-sig"),
    "unicode.csv": lambda h, r: sheet(h, r, delimiter="\t").encode("utf-16"),
    "windows.csv": lambda h, r: delimited([h, *r]).replace("\n", "\r\n").encode(),
    "hinted.csv": lambda h, r: ("sep=|\r\n" + delimited([h, *r], delimiter="|")).encode(),
    "from r.tsv": lambda h, r: delimited([h, *r], delimiter="\t", quoting=csv.QUOTE_ALL).encode(),
    "a.csv.gz": lambda h, r: gzip.compress(delimited([h, *r]).encode()),
    "a.csv.bz2": lambda h, r: bz2.compress(delimited([h, *r]).encode("utf-16")),
    "a [1].jsonl": json_lines,
    "upper.jsonl.xz": lambda h, r: lzma.compress(json_lines([x.upper() for x in h], r)),
    "a.jsonl.zst": lambda h, r: b"".join(zstd.compress(json_lines(h, x)) for x in (r[:1], r[1:])),
    "array.json": lambda h, r: json.dumps(
        [dict(zip(h, row, strict=True)) for row in r], indent=2, ensure_ascii=False
    ).encode(),
    "a.xlsx": lambda h, r: workbook([["Read me"]], [["Our data"], [], h, *r], []),
    "a.parquet": parquet,
    "part-0000.PARQUET": lambda h, r: parquet(h, r, row_group_size=2, compression="zstd"),
}


def saved(folder, way, header, rows):
    folder.mkdir(exist_ok=True)
    (folder / way).write_bytes(WAYS[way](header, rows))
    return folder / way
