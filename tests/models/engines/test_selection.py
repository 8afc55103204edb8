import time
from dataclasses import dataclass

import pytest
import torch

from calibserve.models.engines.candidates import TOLERANCES
from calibserve.models.engines.selection import Candidate, choose_engine
from calibserve.models.errors import ModelError
from calibserve.models.sampling.samples import Samples


@dataclass
class Fake:
    """An engine whose answers are the reference's after `change`."""

    change: object = lambda samples: samples
    batch_sizes: tuple = (1, 4)
    delay: float = 0

    def __call__(self, pixels):
        time.sleep(self.delay)
        random = torch.Generator().manual_seed(0)
        logits, features = (3 * torch.randn(len(pixels), *shape, generator=random) for shape in ((8, 10), (6,)))
        return self.change(Samples(logits, features))


def choose(**engines):
    """Each keyword is a name and a precision, such as `first_float32`."""

    def candidate(key, engine):
        name, precision = key.split("_")
        return Candidate(name, precision, lambda _: engine, TOLERANCES[precision])

    candidates = [candidate(key, engine) for key, engine in engines.items()]
    return choose_engine(candidates, None, Fake(), torch.zeros).candidate.name


def fail(error):
    def change(_):
        raise error

    return change


FAULTS = {
    "swapped classes": lambda s: s._replace(logits=s.logits.flip(-1)),
    "one wrong pass": lambda s: s._replace(logits=s.logits.index_fill(1, torch.tensor([5]), 0)),
    "offsets that a softmax hides": lambda s: s._replace(logits=s.logits + 3),
    "wrong features": lambda s: s._replace(features=-s.features),
    "overflow": lambda s: s._replace(features=s.features / 0 * 0),
    "a missing pass": lambda s: s._replace(logits=s.logits[:, 1:]),
    "only in the larger batch": lambda s: s._replace(logits=s.logits.roll(1, 0)),
    "an unknown operator": fail(RuntimeError("no such operator")),
}


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_engine_is_passed_over_with_a_warning(fault, precision, caplog):
    assert choose(**{f"wrong_{precision}": Fake(FAULTS[fault])}, right_float32=Fake()) == "right"
    assert f"not using wrong in {precision}" in caplog.text


def test_rounding_passes_only_in_a_low_precision():
    rounded = Fake(lambda samples: Samples(*(each.bfloat16().float() for each in samples)))
    assert choose(rounded_bfloat16=rounded, exact_float32=Fake()) == "rounded"
    assert choose(rounded_float32=rounded, exact_float32=Fake()) == "exact"


def test_timing_chooses_within_a_precision_and_never_between_two():
    assert choose(slow_float16=Fake(delay=0.05), quick_float16=Fake()) == "quick"
    assert choose(slow_float16=Fake(delay=0.05), quick_float32=Fake()) == "slow"


def test_a_lack_of_memory_or_of_right_engines_is_raised():
    with pytest.raises(torch.OutOfMemoryError):
        choose(hungry_float16=Fake(fail(torch.OutOfMemoryError())), modest_float32=Fake())
    with pytest.raises(ModelError, match="answers are off"):
        choose(wrong_float32=Fake(FAULTS["wrong features"]))
