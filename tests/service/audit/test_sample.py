import time

import numpy as np
import pytest
from sqlalchemy import func, select

from calibserve.service.audit import sample as sample_module
from calibserve.service.audit.sample import AuditSample, DrawnImage
from calibserve.service.database import Database
from calibserve.service.schema import audit_outputs, create_tables


def draw(name, days_old=0.0, passes=2):
    logits = np.full((passes, 3), len(name), "<f4").tobytes()
    answer = {"id": name, "drawn": time.time() - days_old * 86_400, "version": 1, "classes": 3, "size": len(logits)}
    answer |= {"predicted": 0, "confidence": 0.5, "max_error": 0.05, "coverage": 0.9}
    return DrawnImage(answer, {"id": name, "logits": logits, "features": b""})


def test_the_limits_drop_the_oldest_and_draws_never_push_labels_out(store_url, monkeypatch):
    create_tables(database := Database(store_url))
    sample, other = AuditSample(database, "model"), AuditSample(database, "other")
    draws = [draw("expired", 31), draw("labelled", 29), *(draw(f"d{age}", age) for age in range(5))]
    sample.add(draws[:3])
    sample.add(draws)
    other.add([draw("theirs"), draw("retired", 31)])
    sample.set_labels({"labelled": 1})
    names = [each.answer["id"] for each in draws]
    assert sample.class_counts([*names, "theirs"]).keys() == {*names[1:]}
    for limit, value, left in (("MAX_IMAGES", 3, 3), ("MAX_BYTES", 50, 2)):
        monkeypatch.setattr(sample_module, limit, value)
        sample.prune()
        assert sample.class_counts(names).keys() == {"labelled", *names[2 : 2 + left]}
    assert sample.clear() == 3
    with database.transaction() as connection:
        assert connection.scalar(select(func.count()).select_from(audit_outputs)) == len(other.class_counts(["theirs"]))


def test_outputs_of_mixed_shapes_give_the_commonest():
    create_tables(database := Database("sqlite://"))
    sample = AuditSample(database, "model")
    sample.add([draw("a"), draw("bb", passes=5), draw("ccc")])
    sample.set_labels({"a": 2, "bb": 0, "ccc": 1})
    logits, features, labels = sample.outputs(sample.labelled(10))
    assert (logits.shape, features, labels) == ((2, 2, 3), None, [2, 1])
    assert logits[:, 0, 0] == pytest.approx([1, 3])
