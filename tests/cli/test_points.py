import numpy as np
import pytest

from autodiff.cli.errors import UsageError
from autodiff.cli.points import read_point

POINT = [1.5, -2.0, 0.03]


@pytest.fixture
def read(tmp_path):
    def read(content, name="point.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_point([str(tmp_path / name)], **options)

    return read


@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2,0.03",
        "1.5\n-2\n3e-2\n",
        "\ufeffa,b,c\r\n1.5, -2, 0.03\r\n\r\n",
        "\ufeff1.5;-2;0.03",
        "a;b;c\n1,5;-2;0,03\n;;\n",
        '"1,5","-2","0,03"',
        "1.5\t\N{MINUS SIGN}2\t.03\t\n",
        "  1.5   -2   0.03\n",
        "Start point, run 3\n\nvalue\n1.5\n\n-2\n0.03\n",
        "sep=;\na;b;c\n1.5;-2;0.03",
        "# written by savetxt\n1.5\r-2\r0.03\r",
        "name,value\nrate,1.5\nshift,-2\nnoise,0.03\n",
        "value,name,note\n1.5,rate,ok\n-2,shift,ok\n0.03,noise,ok\n",
        ",0\n0,1.5\n1,-2\n2,0.03\n",
        ",a,b,c\n0,1.5,-2,0.03\n",
        ",,\n,1.5,\n,-2,\n,0.03,\n",
    ],
)
def test_sheets_as_people_save_them(read, text):
    assert read(text).tolist() == POINT


def test_grids_labels_and_the_decimal_option(read):
    assert read("a,b\n1,2\n3,4\n").tolist() == [[1, 2], [3, 4]]
    assert read("y,x\n1,2\n", names=["x", "y"]) == {"x": 2, "y": 1}
    assert read("x\n1,5\n-2\n0,03\n", decimal=",").tolist() == POINT
    assert read("1,5\n2,5\n", decimal=".").tolist() == [[1, 5], [2, 5]]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "no numbers"),
        ("a,b\n", "no numbers"),
        ("1,5\n2,5\n", "line 1: 1,5 may be one number or two"),
        ("1,234;5", "decimals or thousands"),
        ("1.234,5;2", "line 1: '1.234,5' is not a number"),
        ("1.5,2,3\n4,5\n", "line 2: a value is missing"),
        ("a,b,c\n1.5,2,\n", "no value under 'c'"),
        ("a,b,c\n,1.5,2\n", "no value under 'a'"),
        ("name,value\nrate,\nshift,2\n", "line 2: a value is missing"),
        ('value\n""\n2\n', "line 2: a value is missing"),
        ("value\nabout 1.5\n2\n", "line 2: 'about 1.5'"),
        ("1.5x\n2\n", "line 1: '1.5x'"),
        ("#N/A\n2\n", "line 1: '#N/A'"),
        ("1\n2\nend\n", "line 3: 'end'"),
        ("0,1,2\n0.5,0.6,0.7\n", "may be a header"),
        ("a,1.5\nb,2\nTotal,3.5\n", "line 3: 'Total' looks like a summary"),
        ("1.5,2".encode("utf-16"), "not UTF-8"),
        ("1.5,2".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_doubtful_sheets_are_refused_with_the_cause(read, content, words):
    with pytest.raises(UsageError, match=words):
        read(content)


def test_json(read):
    point = read('\ufeff{"w": [[1, 2], [3, 4]], "b": 2, "ragged": [[1], [2, 3]]}', "point.json")
    assert (point["w"].tolist(), point["b"], point["ragged"][1].tolist()) == ([[1, 2], [3, 4]], 2, [2, 3])
    for text, words in [("[1, 2,]", "line 1 column"), ('[1, "2"]', r"point\[1\]"), ('{"a": 1, "a": 2}', "repeated")]:
        with pytest.raises(UsageError, match=words):
            read(text, "point.json")


def test_numpy_files_keep_their_dtype_and_are_never_unpickled(tmp_path, read):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    np.save(tmp_path / "a.npy", np.float32(POINT))
    np.savez(tmp_path / "b.npz", w=POINT, b=2.0)
    np.save(tmp_path / "c.npy", np.array([Trap()]))
    np.savez(tmp_path / "d.npz", w=np.array([Trap()]))
    assert read_point([str(tmp_path / "a.npy")]).dtype == np.float32
    assert read_point([str(tmp_path / "b.npz")])["w"].tolist() == POINT
    for name in ("c.npy", "d.npz"):
        with pytest.raises(UsageError, match="never unpickled"):
            read_point([str(tmp_path / name)])
    for content in (b"", b"1,2,3", (tmp_path / "a.npy").read_bytes()[:-3]):
        with pytest.raises(UsageError, match="not a whole NumPy file"):
            read(content, "e.npy")
    assert not (tmp_path / "unpickled").exists()


def test_numbers_on_the_command_line():
    for words in (["1.5,-2,3e-2"], ["1.5", " -2", ".03"], ["1.5; -2; 0.03"], ["[1.5, -2, 0.03]"]):
        assert read_point(words).tolist() == POINT
    assert (read_point(["2"]), read_point(["x=1,", "y = 2j"])) == (2.0, {"x": 1, "y": 2j})
    for text, words in [
        ("1,two", "'two' is neither"),
        ("x=1,2", "name"),
        ("gone.csv", "No such file"),
        ("", "neither"),
    ]:
        with pytest.raises(UsageError, match=words):
            read_point([text])


@pytest.mark.parametrize("header", [b"(30000000000000,), }", b"(3,(, }             "])
def test_a_damaged_header_is_named(tmp_path, header):
    np.save(path := tmp_path / "point.npy", np.ones(3))
    path.write_bytes(path.read_bytes().replace(b"(3,), }             ", header))
    with pytest.raises(UsageError, match="not a whole NumPy file"):
        read_point([str(path)])


def test_a_cell_too_long_for_a_table_is_named(tmp_path):
    (path := tmp_path / "point.csv").write_text("a" * 200_000 + "\n1\n")
    with pytest.raises(UsageError, match="not a table of numbers"):
        read_point([str(path)])
