"""Models whose layers differ in their windows, head sizes and RoPE, in every form, against transformers."""

import numpy as np
import pytest

from ovserve.engine.stored_model import StoredModel
from ovserve.graphs.forms.eager import EagerForm
from tests.support import example_family
from tests.support.families import EXAMPLE, MINISTRAL, MISTRAL, MIXED, QWEN3_NEXT, WINDOW
from tests.support.forms import EACH_ISA, cut, form_logits, max_error, stored_logits
from tests.support.models import random_tokens, reference_logits, write_random_model

CONFIGS = {"mixed": MIXED, "example": EXAMPLE, "mistral": MISTRAL, "ministral": MINISTRAL, "qwen3-next": QWEN3_NEXT}
TOKENS = random_tokens(390)
# Prefill within the window, across it and past it, and decoding at the edges of the window and of blocks.
PIECES = cut(TOKENS, 30, WINDOW - 1, WINDOW, WINDOW + 1, 78, 79, 80, 81, 370, 371)


@pytest.fixture(scope="module", params=CONFIGS)
def model(request, repository, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        example_family.register(patch)
        source = write_random_model(tmp_path_factory.mktemp(request.param), CONFIGS[request.param])
        yield source, repository.pull(str(source), precision="fp16").folder, reference_logits(source, TOKENS)


@pytest.mark.parametrize("form", ["stored", "cpu", "paged"])
def test_every_form_matches_whole_and_in_chunks(model, form):
    _, folder, expected = model
    for pieces in ([TOKENS], PIECES):
        assert max_error(form_logits(folder, form, pieces), expected) < 2e-3


def test_the_eager_form_matches(model):
    _, folder, expected = model
    stored = StoredModel(folder)
    form, hidden = EagerForm(stored.architecture), stored.table("embeddings").decompress(np.array(TOKENS))
    for stage in stored.stages:
        *_, hidden = stage.build(stored.architecture, stored.weights(stage.name), form, hidden).values()
    assert max_error(hidden, expected) < 2e-3


@pytest.mark.parametrize("model", ["mixed"], indirect=True)
@pytest.mark.parametrize("isa", EACH_ISA)
def test_a_window_is_split_among_many_threads_on_each_instruction_set(model, isa):
    _, folder, expected = model
    assert max_error(form_logits(folder, isa, PIECES, threads=7), expected) < 2e-3


def test_a_calibrated_conversion_stays_close(model, repository):
    source, _, expected = model
    logits = stored_logits(repository.pull(str(source), precision="int4").folder, [TOKENS])
    assert np.corrcoef(logits.ravel(), expected.ravel())[0, 1] > 0.85
