from pathlib import Path

import pytest

from calibserve.models.loading.imagenet import imagenet_labels
from calibserve.models.loading.model import Model, numbered
from calibserve.service.cli.image_sets import ImageSet, find_image_set
from calibserve.service.cli.labelling import possible_labels
from calibserve.service.errors import SetupError
from support.data import encoded, picture, write_class_folders


def labels_of(names, labels, has_names=True):
    images = ImageSet(Path(), [Path(name) for name in names], names)
    possible = possible_labels(images, Model("model", None, None, tuple(labels), has_names))
    return [each.tolist() for each in possible.values()]


def test_clutter_is_skipped_and_images_are_found_whatever_their_names(tmp_path):
    write_class_folders(tmp_path, ["a", "b", ".ipynb_checkpoints", "__MACOSX"], 1)
    for name in (".DS_Store", "._0.png", "Thumbs.db", "notes.txt", "README"):
        (tmp_path / "a" / name).write_text("BMW and other clutter")
    for name in ("B.JPG", "download", "x.php"):
        (tmp_path / "a" / name).write_bytes(encoded(picture(), "JPEG"))
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    found = find_image_set(tmp_path)
    assert [file.name for file in found.files] == ["0.png", "B.JPG", "download", "x.php", "0.png"]
    assert found.names == list("aaaab")


def test_names_match_labels_however_they_are_spelled():
    assert labels_of(["Sea_Lion", "e\u0301meu", "tench"], ["émeu", "tench, Tinca tinca", "sea lion"]) == [[2, 0, 1]]
    assert labels_of(["02", "10"], ["10", "2", "3"]) == [[1, 0]]
    assert labels_of(["yak", "0"], ["cat", "dog"]) == labels_of(["0", "1"], ["cat", "dog", "gnu"]) == []
    with pytest.raises(SetupError, match="Sea_Lion"):
        labels_of(["Sea_Lion", "cat"], ["émeu", "cat"])


def test_synset_folders_work_for_any_imagenet_model():
    synsets, labels = ["n01443537", "n02012849", "n03126707"], imagenet_labels(1000)  # A goldfish and both cranes.
    short = [label.split(", ")[0].replace(" ", "_") for label in labels]
    assert labels_of(synsets, labels) == labels_of(synsets, short) == [[1, 134, 517]]
    assert labels_of(synsets, numbered(1000), has_names=False) == [[1, 134, 517]]
    assert labels_of(synsets, ["background", *short]) == [[2, 135, 518]]
    assert labels_of(synsets[:1], short[::-1]) == [[998]]
    assert labels_of(["n01440764", "n01443537"], ["goldfish", "tench"]) == [[1, 0]]


MANIFESTS = {
    "plain": "path,label\nimages/a 1.png,cat\nimages/b.png,3\n",
    "no header": "images/a 1.png,cat\nimages/b.png,3",
    "label first, any headings": "species;photo\ncat;images/a 1.png\n3;images/b.png\n",
    "pandas": ",file,notes,Label\n0,images/a 1.png,,cat\n1,images/b.png,blurred,3.0\n",
    "Windows": '\ufeffValidation set\r\n\r\nfile,class\r\n"images\\a 1.png", cat \r\nimages\\b.png,3\r\n,\r\n',
    "whole paths": "{0}/images/a 1.png\tcat\n{0}/images/b.png\t3\n",
}


@pytest.fixture
def manifest(tmp_path):
    (tmp_path / "images").mkdir()
    for name in ("a 1.png", "b.png"):
        (tmp_path / "images" / name).touch()

    def read(text):
        (tmp_path / "m.csv").write_bytes(text.format(tmp_path).encode() if isinstance(text, str) else text)
        return find_image_set(tmp_path / "m.csv")

    return read


@pytest.mark.parametrize("kind", MANIFESTS)
def test_manifests_as_people_save_them(manifest, tmp_path, kind):
    found = manifest(MANIFESTS[kind])
    assert (found.files, found.names) == ([tmp_path / "images/a 1.png", tmp_path / "images/b.png"], ["cat", "3"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("path,label\nimages/b.png,cat\nimages/b.png,\n", "line 3 has no label"),
        ("path,colour,species\nimages/b.png,red,cat\n", "could be the labels"),
        ("path,mask,label\nimages/b.png,images/b.png,cat\n", "both name files"),
        ("path,label\nb.png,cat\n", "no column names files that exist"),
        (MANIFESTS["plain"].encode("utf-16"), "UTF-8"),
        ("", "blank"),
    ],
)
def test_a_manifest_that_would_need_a_guess_is_refused(manifest, text, cause):
    with pytest.raises(SetupError, match=cause):
        manifest(text)
