import gzip

import pytest

from ray_ckpt.errors import ConfigError
from ray_ckpt.serve.autoscaling.simulator.model import Service
from ray_ckpt.serve.autoscaling.simulator.trace import read_trace

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
PLAIN = HEADER + "2024-03-05 23:59:59.5,2000,10\n2024-03-06 00:00:01.0,0,100\n"
MOONCAKE = (
    '{"timestamp": 0, "input_length": 2000, "output_length": 10, "hash_ids": [0, 1]}\n'
    '{"timestamp": 1500, "input_length": 0, "output_length": 100, "hash_ids": []}\n'
)
BURSTGPT = (
    "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
    "5,ChatGPT,2000,10,2010,Conversation log\n6.5,GPT-4,0,100,100,API log\n"
)
EXPECTED = [pytest.approx((0, 0.35)), pytest.approx((1.5, 2.05))]


@pytest.fixture
def read(tmp_path):
    def read(content, unit=None):
        path = tmp_path / "trace.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_trace(path, Service(), unit)

    return read


def timed(first, second):
    return f'{HEADER}"{first}",2000,10\n"{second}",0,100\n'


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        BURSTGPT,
        MOONCAKE,
        "# Mooncake\n" + MOONCAKE,
        ("\n" + MOONCAKE.upper().replace("\n", "\r\n\r\n")).encode("utf-16"),
        MOONCAKE.replace("1500", "1.5"),
        MOONCAKE.replace('p": 0', 'p": 1709683199500').replace("1500", "1709683201000"),
        *(PLAIN.replace(",", separator) for separator in (";", "\t", "|", " , ")),
        *(PLAIN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-be")),
        *(PLAIN.replace("\n", end) for end in ("\r\n", "\r", "\n\n,,\n", ",\n", "\n# a, b\n")),
        ("Requêtes de mars\n\n" + PLAIN).encode("cp1252"),
        "sep=;\n" + PLAIN.replace(",", ";").replace(".", ",").replace("2000", "2.000"),
        PLAIN.lower(),
        PLAIN.rstrip(),
        HEADER + "0.000,2000.000,10\n1.500,0.000,100\n",
        PLAIN.replace("2000", '"2,000"').replace("100", "100.0"),
        PLAIN.replace(",10\n", ",10\n" + HEADER),
        "time prompt_tokens completion_tokens\n7 2000 10\n8.5 0 100\n",
        "id,Output Tokens,Arrival (ms),Input Tokens\nb,100,1500,0\na,10,0,2000\n",
        timed("2024-03-05T23:59:59.5Z", "2024-03-06T01:00:01+01:00"),
        timed("2024-03-05 23:59:59.500000000 UTC", "2024-03-06 00:00:01 UTC"),
        timed("2024/3/5 23:59:59.5", "2024/3/6 0:00:01"),
        timed("3/15/2024 11:59:59.5 PM", "3/16/2024 12:00:01 AM"),
        timed("15.03.24 23:59:59,5", "16.03.24 00:00:01"),
        timed("01/02/2024 10:00:00", "01/02/2024 10:00:01.5"),
        timed("5 Mar 2024 23:59:59.5", "March 6, 2024 00:00:01"),
        timed(1709683199.5, 1709683201),
        *(timed(17096831995 * 10**n, 17096832010 * 10**n) for n in (2, 5, 8)),
    ],
)
def test_exports_of_one_trace_read_the_same(read, content):
    assert read(content) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "line 1: found no column named TIMESTAMP"),
        ("[\n" + MOONCAKE + "]", "line 1: this is not a JSON object"),
        (MOONCAKE + "[]", "line 3: this is not a JSON object"),
        (MOONCAKE + '{"timestamp": 9, "input_length": 1}', "line 3: output_length is empty"),
        (MOONCAKE.replace("input_", ""), "line 1: found no column named ContextTokens"),
        (MOONCAKE.replace("100", "9" * 400), "line 2: .* over a day"),
        (timed("10:00:00", "10:00:01"), "line 2: .* Give a time"),
        (timed("2024-03-05 10:00 CST", "2024-03-05 10:01 CST"), "line 2: .* Give a time"),
        (HEADER, "line 1: no requests"),
        ("March\ntime,ContextTokens\n1,2\n", "line 2: found no column named GeneratedTokens"),
        ("time," + HEADER, "line 1: 'time' and 'TIMESTAMP' could each be"),
        (b"PK\x03\x04", "line 1: .* Export it as CSV"),
        (PLAIN + "\n2024-03-06 00:00:02,5\n", "line 5: it has 2 fields"),
        (PLAIN.replace("2000", "2,000"), "line 2: it has 4 fields"),
        (PLAIN.replace("2000", '"2000'), "line 2: .* Check its quotes"),
        *(
            (PLAIN.replace("100", bad), f"line 3: GeneratedTokens is '{bad}'")
            for bad in ("-1", "NaN", "inf", "1.5", "many", "1e999")
        ),
        (HEADER + "0,2.000,1\n1,5.000,1\n", "line 2: .* decimals or thousands"),
        (PLAIN.replace("100", ""), "line 3: GeneratedTokens is empty"),
        (PLAIN.replace("100", "1e9"), "line 3: .* over a day"),
        (PLAIN + "Total,2000,110\n", "line 4: TIMESTAMP is 'Total'"),
        (PLAIN + "1970-01-01 00:00:00,1,1\n", "line 4: .* over a year"),
        (timed("2024-02-30 10:00:00", "2024-03-01 10:00:00"), "line 2: TIMESTAMP is '2024-02-30"),
        (timed("2024-03-05", "2024-03-06"), "line 2: .* Give a time"),
        (timed(1709683199, "2024-03-06 00:00:01"), "line 3: .* Give a number"),
        (timed("2024-03-05 10:00:00", "2024-03-05 10:00:01Z"), "line 3: .* time zone"),
        (timed("01/02/2024 23:59:59", "02/02/2024 00:00:01"), "line 3: .* day or the month"),
        (timed("13/03/2024 23:59:59", "03/14/2024 00:00:01"), "line 3: .* day or the month"),
        (timed(500, "1,500"), "line 3: .* decimals or thousands"),
        (timed(45356.25, 45356.5), "line 2: .* --time-unit"),
    ],
)
def test_a_bad_trace_is_refused_by_line_and_cause(read, content, message):
    with pytest.raises(ConfigError, match=rf"trace\.csv, {message}"):
        read(content)


def test_the_unit_of_time_can_be_given(read):
    assert read(timed(45356.25, 45356.5), "days")[1].arrival == 6 * 3600
    assert read(timed(0, 1500), "ms") == EXPECTED


def test_dates_keep_one_order_across_the_twelfth(read):
    assert read(timed("12/03/2024 23:59:59.5", "13/03/2024 00:00:01")) == EXPECTED


def test_a_gzipped_trace_is_read_and_a_damaged_one_named(tmp_path):
    path, packed = tmp_path / "a [1]::*.jsonl.GZ", gzip.compress(MOONCAKE.encode())
    path.write_bytes(packed)
    assert read_trace(path, Service()) == EXPECTED
    for damaged in (packed[:-20], packed[:20] + bytes(60), b"plain"):
        path.write_bytes(damaged)
        with pytest.raises(ConfigError, match="Cannot read the trace"):
            read_trace(path, Service())


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.csv: No such file"):
        read_trace(tmp_path / "absent.csv", Service())
