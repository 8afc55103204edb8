import io
import json
import pickle
import unicodedata
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

from calibserve.calibrators import DataError, read_validation
from calibserve.calibrators.errors import TooLargeError
from support.data import CLASSES, npy, npz, synthetic

LOGITS, LABELS = synthetic(60, 4)
POINT = LOGITS[:, 0]
NAMES = np.array(CLASSES)[LABELS]


@pytest.fixture
def read(tmp_path):
    """As the service reads: from open files."""

    def read(content, labels=None, **options):
        (tmp_path / "upload").write_bytes(content if isinstance(content, bytes) else content.encode())
        with (tmp_path / "upload").open("rb") as file:
            return read_validation(file, labels and io.BytesIO(labels), **options)

    return read


def assert_holds(data, logits):
    assert np.array_equal(data.logits.squeeze(1), logits)
    assert np.array_equal(data.labels, LABELS)


def csv(header=("0", "1", "2", "3", "4", "label"), row=lambda i: [*POINT[i], LABELS[i]], separator=","):
    lines = [*([header] if header else []), *map(row, range(60))]
    return "".join(separator.join(map(str, line)) + "\n" for line in lines)


STACKS = {
    "npz": npz(logits=LOGITS, labels=LABELS),
    "compressed": npz(np.savez_compressed, scores=LOGITS.astype(np.float64), targets=LABELS.astype(np.float32)),
    "safetensors": safetensors.torch.save({"logits": torch.tensor(LOGITS), "y": torch.tensor(LABELS)}),
    "json": json.dumps({"predictions": LOGITS.tolist(), "ground_truth": LABELS.tolist()}).encode(),
    "json with a mark": json.dumps({"logits": LOGITS.tolist(), "labels": NAMES.tolist()}, indent=1).encode("utf-8-sig"),
    "column": npz(logits=np.asfortranarray(LOGITS), labels=LABELS[:, None].astype(np.uint8)),
    "one-hot": npz(logits=LOGITS, labels=np.eye(5)[LABELS]),
    "names": npz(logits=LOGITS, labels=NAMES),
    "LNC": npz(logits=LOGITS.transpose(1, 0, 2), labels=LABELS),
    "NCL": npz(logits=LOGITS.transpose(0, 2, 1), labels=LABELS),
    "with predicted classes": npz(logits=LOGITS, labels=LABELS, predictions=POINT.argmax(1), paths=np.array([{}])),
}
TABLES = {
    "pandas": csv(),
    "index": csv(("", 0, 1, 2, 3, 4, "label"), lambda i: [i, *POINT[i], LABELS[i]]),
    "index saved twice": csv(("", "Unnamed: 0", 0, 1, 2, 3, 4, "y"), lambda i: [i, i, *POINT[i], LABELS[i]]),
    "no header": csv(None),
    "label first": csv(None, lambda i: [LABELS[i], *POINT[i]]),
    "savetxt": csv(None, lambda i: [f"{value:.18e}" for value in (*POINT[i], LABELS[i])]),
    "extra columns": csv(
        ("file", "Label", "pred", "conf", *(f"z_{k}" for k in range(5))),
        lambda i: [f"{i}.png", LABELS[i], 1, 0.5, *POINT[i]],
    ),
    "numbered out of order": csv(
        ("z4", "z0", "z1", "z2", "z3", "target"), lambda i: [*np.roll(POINT[i], 1), LABELS[i]]
    ),
    "named out of order": csv((*CLASSES[::-1], "label"), lambda i: [*POINT[i, ::-1], NAMES[i]]),
    "named in capitals, decomposed": unicodedata.normalize(
        "NFD", csv((*CLASSES[::-1], "label"), lambda i: [*POINT[i, ::-1], NAMES[i]]).upper()
    ),
    "excel": "\ufeff" + csv().replace("\n", "\r\n"),
    "continental": csv(separator=";").replace(".", ","),
    "tabs": csv(separator="\t"),
    "title and blanks": "Validation logits, March,,,,\n\n,,,,,\n" + csv().replace("\n", "\n\n", 9) + ",,,,,\n\n",
    "trailing separator": csv().replace("\n", ",\n"),
}


@pytest.mark.parametrize("kind", STACKS)
def test_stacks_as_people_save_them(read, kind):
    assert_holds(read(STACKS[kind], class_names=CLASSES), LOGITS)


@pytest.mark.parametrize("kind", TABLES)
def test_tables_as_people_save_them(read, kind):
    assert_holds(read(TABLES[kind], class_names=CLASSES), POINT)
    if not kind.startswith("named"):
        assert_holds(read(TABLES[kind]), POINT)


GRADES = ("grade1", "grade2", "grade3", "grade4", "normal")


@pytest.mark.parametrize("label", [lambda i: GRADES[LABELS[i]], lambda i: LABELS[i]])
def test_a_class_outside_a_numbered_series_is_kept(read, label):
    assert_holds(read(csv((*GRADES, "label"), lambda i: [*POINT[i], label(i)])), POINT)


@pytest.mark.parametrize("label", [lambda i: NAMES[i], lambda i: LABELS[i]])
def test_a_column_that_may_not_be_a_class_is_never_guessed_at(read, label):
    table = csv((*CLASSES, "loss", "label"), lambda i: [*POINT[i], i / 7, label(i)])
    with pytest.raises(DataError, match="'loss' may or may not be a class"):
        read(table)
    assert_holds(read(table, class_names=CLASSES), POINT)


def test_a_misspelled_label_is_named(read):
    with pytest.raises(DataError, match="'gun' heads no column"):
        read(csv((*CLASSES, "label"), lambda i: [*POINT[i], NAMES[i] if i else "gun"]))


def test_headings_with_a_prefix_name_their_classes(read):
    table = csv((*(f"logit_{name}" for name in CLASSES[::-1]), "loss", "y"), lambda i: [*POINT[i, ::-1], 0.5, NAMES[i]])
    assert_holds(read(table, class_names=CLASSES), POINT)
    assert read(table).class_names == CLASSES[::-1]


def test_pandas_own_headings_are_positions_even_if_classes_are_named_by_numbers(read):
    assert_holds(read(csv(), class_names=list("43210")), POINT)


def test_percentages_are_probabilities(read):
    shares = torch.tensor(POINT / 4).softmax(1).numpy()
    for content in (
        npz(logits=100 * shares, labels=LABELS),
        csv(row=lambda i: [*(100 * shares[i]).round(2), LABELS[i]]),
        csv(row=lambda i: [*(f"{share:.2%}" for share in shares[i]), LABELS[i]]),
    ):
        data = read(content)
        assert data.normalised
        assert np.allclose(data.logits[:, 0].exp(), shares, atol=1e-4)
    with pytest.raises(DataError, match="percentages.*exact zero"):
        read(npz(logits=(100 * torch.tensor(POINT).softmax(1)).round(), labels=LABELS))


def test_lists_of_tensors_straight_from_a_network(tmp_path):
    passes = list((torch.tensor(LOGITS, requires_grad=True) * 1).unbind(1))
    torch.save({"logits": passes, "labels": list(torch.tensor(LABELS))}, tmp_path / "v.pt")
    assert_holds(read_validation(tmp_path / "v.pt"), LOGITS)
    torch.save({"logits": passes[0].split(32), "labels": torch.tensor(LABELS)}, tmp_path / "v.pt")
    with pytest.raises(DataError, match="torch.cat"):
        read_validation(tmp_path / "v.pt")


@pytest.mark.parametrize(
    "labels",
    [
        npy(LABELS),
        "\n".join(["label", *NAMES]).encode(),
        "\n".join(map(str, LABELS)).encode(),
        json.dumps(LABELS.tolist()).encode(),
    ],
)
def test_labels_in_their_own_file(read, labels):
    assert_holds(read(npy(LOGITS), labels, class_names=CLASSES), LOGITS)


def test_bfloat16_safetensors(read):
    rounded = torch.tensor(LOGITS).bfloat16()
    assert_holds(read(safetensors.torch.save({"logits": rounded, "labels": torch.tensor(LABELS)})), rounded.float())


def test_an_open_order_is_asked_for_and_a_stated_one_is_kept(read):
    square = synthetic(60, 5)[0]
    swapped = npz(logits=square.transpose(0, 2, 1), labels=LABELS)
    with pytest.raises(DataError, match="NLC or NCL.*layout"):
        read(swapped, classes=5)
    assert_holds(read(swapped, layout="NCL"), square)
    stated = npz(logits=square, labels=LABELS, layout="NLC")
    assert_holds(read(stated), square)
    with pytest.raises(DataError, match="states its own axis order"):
        read(stated, layout="NCL")


def test_a_torch_file_opens_by_path_only_and_never_runs_code(read, tmp_path):
    torch.save({"logits": torch.tensor(LOGITS), "labels": torch.tensor(LABELS)}, tmp_path / "v.pt")
    assert_holds(read_validation(tmp_path / "v.pt"), LOGITS)
    with pytest.raises(DataError, match="np.savez"):
        read((tmp_path / "v.pt").read_bytes())

    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"logits": Touch()}, tmp_path / "v.pt")
    with pytest.raises(DataError, match="run code"):
        read_validation(tmp_path / "v.pt")
    assert not (tmp_path / "ran").exists()


def zipped(**members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(f"{name}.npy", content)
    return file.getvalue()


REFUSED = {
    "empty": b"",
    "pickle": pickle.dumps({"logits": LOGITS}),
    "pickled Python objects": npz(logits=LOGITS, labels=NAMES.astype(object)),
    "truncated": STACKS["npz"][:-100],
    "CRC": STACKS["npz"].replace(LOGITS.tobytes()[:8], bytes(8)),
    "too few bytes": zipped(
        logits=npy(LOGITS).replace(b"(60, 4, 5), }" + b" " * 9, b"(60000000000, 4, 5), }"), labels=npy(LABELS)
    ),
    "no labels": npz(logits=LOGITS),
    "no table of numbers": "hello",
    "give the labels too": npy(LOGITS),
    "could be the logits": npz(scores=LOGITS, predictions=LOGITS, labels=LABELS),
    "have 3 classes": npz(logits=LOGITS[..., :3], labels=LABELS),
    "not one-hot": npz(logits=LOGITS, labels=np.eye(5)[LABELS] * 0.9),
    "'yak' names no single class": npz(logits=LOGITS, labels=np.where(LABELS, NAMES, "yak")),
    "regular array": json.dumps({"logits": [[1, 2], [1]], "labels": [0, 1]}),
    "row 0": json.dumps({"logits": [[float("nan")] * 5], "labels": [0]}),
    "UTF-8": csv().encode("utf-16"),
    "line 62 has 2 values": csv() + "total,5\n",
    "line 2, '0': 'oops' is not a number": csv().replace(str(POINT[0, 0]), "oops"),
    "'pred' holds whole numbers": csv((*"abcde", "pred", "label"), lambda i: [*POINT[i], 1, LABELS[i]]),
    "'gun' may or may not": csv(("gun", *CLASSES[:4], "label")),
    "could be the labels": csv(None, lambda i: [*POINT[i], i % 2, LABELS[i]]),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_its_cause(read, cause):
    with pytest.raises(DataError, match=cause):
        read(REFUSED[cause], class_names=CLASSES)


def test_the_cap_counts_the_unpacked_size(read):
    with pytest.raises(TooLargeError, match="unpacks"):
        read(npz(np.savez_compressed, logits=np.zeros((1000, 100, 5)), labels=LABELS), max_bytes=100_000)


@pytest.mark.parametrize(
    "kind", ["npz", "compressed", "safetensors", "json", "names", "index", "no header", "continental"]
)
def test_mutated_files_are_read_or_refused_but_never_crash(read, kind, mutations):
    original = STACKS[kind] if kind in STACKS else TABLES[kind].encode()
    outcomes = set()
    for mutated in mutations(original):
        try:
            outcomes.add(bool(read(mutated, class_names=CLASSES if len(mutated) % 2 else None).logits.isfinite().all()))
        except DataError:
            outcomes.add("refused")
    assert "refused" in outcomes
    assert False not in outcomes
