import pytest

from everynode.errors import CannotRun
from everynode.files.catalog import load_catalog, load_prices, parse_catalog

CLEAN = """\
name,price,cpu,memory,pods,nvidia.com/gpu,label:example.test/Size,label:local
small,0.125,1930m,3055Mi,29,,2048,true
large,1234.5,7.5,64Gi,1100,2,65536,
"""
WANT = [
    (
        "small",
        0.125,
        {"cpu": 1930, "memory": 3055 * 2**20, "pods": 29},
        {"example.test/Size": "2048", "local": "true"},
    ),
    (
        "large",
        1234.5,
        {"cpu": 7500, "memory": 2**36, "pods": 1100, "nvidia.com/gpu": 2},
        {"example.test/Size": "65536"},
    ),
]
HEADER = CLEAN.splitlines()[0]


def read(data):
    types = parse_catalog(data if isinstance(data, bytes) else data.encode(), "types.csv").types
    return [(each.name, each.price, each.allocatable, each.labels) for each in types]


SAVED = {
    "clean": CLEAN,
    "Windows": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "Unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "title and empty rows": "sep=,\nOur types,,\n,,\n"
    + CLEAN.replace("\nlarge", "\n,,,\n# old\nlarge")
    + ",,,\n",
    "padded": CLEAN.replace(",", " , ").replace("\n", ",,\n"),
    "capitals": CLEAN.replace("name,price,cpu", "Name,Price,CPU")
    .replace("label:", "Label: ")
    .replace("true", "TRUE"),
    "a column of remarks": CLEAN.replace("name,", "remark,name,")
    .replace("small", '"a, b",small')
    .replace("large", ",large"),
    "formatted": f'{HEADER}\nsmall,$0.125,1930m,"3,055 MiB",29,-,"2,048",true\n'
    'large,"$1,234.50",7.5,64Gi,"1,100",2.00,"65,536",\n',
    "German": HEADER.replace(",", ";") + "\nsmall;0,125 €;1930m;3055Mi;29;;2.048;true\n"
    "large;1.234,50 €;7,5;64Gi;1.100;2;65.536;\n",
    "copied with its Markdown fence": f"```csv\n{CLEAN}```\n",
    "two exports joined": CLEAN + CLEAN,
}


@pytest.mark.parametrize("data", SAVED.values(), ids=SAVED)
def test_however_it_was_saved(data):
    assert read(data) == WANT


def test_a_restyled_header_and_whole_numbers_with_a_point():
    header = "NAME,PRICE,CPU,MEMORY,Ephemeral Storage,HUGEPAGES-2MI,NVIDIA.COM/GPU"
    header += ",Label:A.Test/Instance Cpu,label:v"
    ((_, _, allocatable, labels),) = read(f"{header}\na,1,1,1Gi,5,6,7,8.0,1.0")
    assert [allocatable[name] for name in ("ephemeral-storage", "hugepages-2Mi", "nvidia.com/gpu")] == [
        5,
        6,
        7,
    ]
    assert labels == {"a.test/instance-cpu": "8", "v": "1.0"}


def test_without_a_pods_column_the_kubelets_default_holds():
    assert read("name,price,cpu,memory\na,0,1,1Gi")[0][2]["pods"] == 110


def test_the_source_names_the_columns_that_have_values_and_are_not_read():
    catalog = parse_catalog(b"name,price,cpu,memory,Max Pods,GPUs,empty,\na,0,1,1Gi,29,1,-,", "types.csv")
    assert catalog.source == "types.csv (ignored columns: max-pods, gpus)"
    assert parse_catalog(CLEAN.encode(), "types.csv").source == "types.csv"


BASE = "name,price,cpu,memory\n"


def test_a_whole_price_may_be_grouped_if_another_price_shows_both_marks():
    data = BASE + 'a,70.08,1,1Gi\nb,"2,243",1,1Gi\nc,"1,121.28",1,1Gi'
    assert sorted(price for _, price, _, _ in read(data)) == [70.08, 1121.28, 2243]


REFUSED = {
    "has no column named price": "name,cost,cpu,memory\na,1,1,1Gi",
    "has no column named name or price or cpu or memory": "",
    "has two columns named cpu": "name,price,cpu,CPU,memory\n",
    "has no instance types": BASE,
    "line 2: a has no price": BASE + "a,,1,1Gi",
    "line 3: the price 'nan'": BASE + "a,1,1,1Gi\nb,nan,1,1Gi",
    "the price '-1'": BASE + "a,-1,1,1Gi",
    "could mark decimals or thousands": BASE + 'a,"1,234",1,1Gi',
    "'1.152' could mark decimals or thousands": BASE + 'a,"0,096",1,1Gi\nb,1.152,1,1Gi',
    "'1,152' could mark decimals or thousands": BASE + 'a,0.096,1,1Gi\nb,"1,152",1,1Gi',
    "cpu: 'two' is not a quantity": BASE + "a,1,two,1Gi",
    "give it a unit": BASE + "a,1,1,16",
    "has 5 cells, but the header has 4": BASE + "a,0,5,1,1Gi",
    "line 3: a is on line 2 too": BASE + "a,1,1,1Gi\na,2,1,1Gi",
    "save the sheet as CSV": b"PK\x03\x04",
    "limited to 50,000 rows": BASE + "a,1,1,1Gi\n" * 50_001,
}


@pytest.mark.parametrize(("message", "data"), REFUSED.items(), ids=REFUSED)
def test_refusals_name_the_cause(message, data):
    with pytest.raises(CannotRun, match=f"^types.csv.*{message}"):
        read(data)


def test_a_missing_file(tmp_path):
    with pytest.raises(CannotRun, match="cannot be read"):
        load_catalog(tmp_path / "none.csv")


def test_the_shipped_catalog():
    listed = load_catalog().find("c5.xlarge", {})
    assert (listed.price, listed.allocatable["cpu"], listed.capacity["cpu"]) == (0.17, 3920, 4000)


REFUSED_PRICES = {
    "has no column named price": "name,cost\na,1",
    "line 2: a has no price": "name,price\na,",
    "line 2: the price 'free'": "name,price\na,free",
    "line 3: a has another price on line 2": "name,price\na,1\na,2",
}


@pytest.mark.parametrize(("message", "text"), REFUSED_PRICES.items(), ids=REFUSED_PRICES)
def test_a_bad_price_list_is_refused(tmp_path, message, text):
    (tmp_path / "prices.csv").write_text(text)
    with pytest.raises(CannotRun, match=message):
        load_prices(tmp_path / "prices.csv")


@pytest.mark.parametrize("name", ["Total", "TOTAL:", "Grand Total", "Subtotal", "m5 Total", "Average"])
def test_a_spreadsheets_total_is_not_an_instance_type(tmp_path, name):
    assert read(f"{CLEAN}{name},1234.625,9430m,67Gi,1129,2,,\n") == WANT
    (tmp_path / "prices.csv").write_text(f"name,price\na,1\n{name},1\nb,2\n{name},3\n")
    assert load_prices(tmp_path / "prices.csv") == {"a": 1, "b": 2}


def test_the_source_says_how_many_types_a_price_list_priced():
    priced = parse_catalog(CLEAN.encode(), "types.csv").with_prices({"small": 1, "lagre": 2}, "prices.csv")
    assert priced.source == "types.csv, with the prices in prices.csv for 1 of its 2 types"
