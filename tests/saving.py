"""The same table, saved in the ways that people's tools save it."""

import bz2
import csv
import gzip
import io
import json
import lzma
import sys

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
    "hinted.csv": lambda h, r: ("sep=|\r\n" + delimited([h, *r], delimiter="|")).encode(),
    "from r.tsv": lambda h, r: delimited([h, *r], delimiter="\t", quoting=csv.QUOTE_ALL).encode(),
    "a.csv.gz": lambda h, r: gzip.compress(delimited([h, *r]).encode()),
    "a.csv.bz2": lambda h, r: bz2.compress(delimited([h, *r]).encode("utf-16")),
    "a [1].jsonl": json_lines,
    "upper.jsonl.xz": lambda h, r: lzma.compress(json_lines([x.upper() for x in h], r)),
    "a.jsonl.zst": lambda h, r: b"".join(zstd.compress(json_lines(h, x)) for x in (r[:1], r[1:])),
    "a.parquet": parquet,
    "part-0000.PARQUET": lambda h, r: parquet(h, r, row_group_size=2, compression="zstd"),
}


def saved(folder, way, header, rows):
    folder.mkdir(exist_ok=True)
    (folder / way).write_bytes(WAYS[way](header, rows))
    return folder / way
