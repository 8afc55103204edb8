import json
import sqlite3

import numpy as np
import pytest

from calibserve.calibrators import DataError
from calibserve.service import Predictor
from calibserve.service.errors import SetupError
from calibserve.service.inference.answer import to_json
from support import ROOT
from support.data import encoded, picture

STORED = ROOT / "tests" / "stored" / "format-1"


def test_python_gets_the_services_answer_for_every_form_of_an_image(server, tiny_model, tmp_path):
    predictor = Predictor.load(tiny_model, store=f"sqlite:///{server.folder}/calibserve.db", device="cpu")
    picture().save(path := tmp_path / "a.png")
    forms = [path, str(path), path.read_bytes(), picture(), np.asarray(picture())]
    expected = server.predict(encoded(picture()), approach=1, max_error=0.2, top_k=2)
    for form in (*forms, forms[-1][None], iter(forms[:1])):
        assert json.loads(to_json(predictor.predict(form, approach=1, max_error=0.2, top_k=2))) == expected
    assert len(predictor.predict(forms * 20).predictions) == 100
    assert f"version 1 (auto), from the store sqlite:///{server.folder}" in predictor.source
    with pytest.raises(DataError, match="max_eror"):
        predictor.predict(path, max_eror=0.1)


def test_a_wrong_setting_is_named():
    with pytest.raises(SetupError, match="pases"):
        Predictor.load(pases=4)


def test_the_store_is_only_read_and_never_created(tmp_path):
    with sqlite3.connect(path := tmp_path / "old #1.db") as connection:
        connection.executescript((STORED / "store.sql").read_text())
    before = path.read_bytes()

    def version(store, **settings):
        predictor = Predictor.load(STORED / "model", store=f"sqlite:///{store}", engine="plain", **settings)
        return predictor.predict(picture()).calibration.version

    assert (version(path), version(path, name="other"), version(tmp_path / "new.db")) == (3, None, None)
    assert version(path, calibration=STORED / "calibration.json") == 1
    assert ([each.name for each in tmp_path.iterdir()], path.read_bytes()) == ([path.name], before)
