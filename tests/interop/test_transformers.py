"""`dfdx port` on a folder with an architecture that only transformers has."""

import json

import numpy as np
import pytest
import torch

from dfdx_py import io
from dfdx_py.cli import main
from dfdx_py.interop import hub
from dfdx_py.models.sources import Source
from tests.models import tiny

transformers = pytest.importorskip("transformers")


@pytest.fixture
def folder(tmp_path):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = transformers.ViTConfig(image_size=8, patch_size=4, num_labels=5, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path)
    return tmp_path


def edit(folder, **entries):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def test_it_is_ported_and_its_own_code_is_not_run(folder, capsys):
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit(folder, auto_map={"AutoModel": "custom.Model", "AutoConfig": "custom.Config"})
    assert main(["port", str(folder), "--json", "--tolerance", "0.01"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["report"]["model"] == "ViTForImageClassification"
    assert 0 < result["plan"]["torch_error"] < 0.01
    edit(folder, architectures=["Model"])
    assert main(["port", str(folder)]) == 1
    assert "is never run" in capsys.readouterr().err
    assert not (folder / "ran").exists()


def test_inputs_that_do_not_fit(folder, capsys):
    np.savez(folder / "inputs.npz", pixel_values=np.ones((1, 2, 8, 8), np.float32))
    assert main(["port", str(folder), "--inputs", str(folder / "inputs.npz")]) == 1
    assert "fails on the example inputs" in capsys.readouterr().err
    assert main(["port", str(folder), "--text", "hello"]) == 1
    assert "takes pixel_values, not text" in capsys.readouterr().err


def test_weights_that_transformers_would_make_up(folder, capsys):
    path = folder / "model.safetensors"
    io.save({key: x for key, x in io.load(path).items() if key != "classifier.weight"}, path)
    edit(folder, return_dict=False)
    assert main(["port", str(folder)]) == 1
    assert "lack classifier.weight, which logits depends on" in capsys.readouterr().err


def test_labels_give_an_accuracy(folder, capsys):
    pixels = np.random.default_rng(0).normal(size=(4, 3, 8, 8)).astype(np.float32)
    np.savez(folder / "inputs.npz", pixel_values=pixels, labels=np.arange(4))
    assert main(["port", str(folder), "--inputs", str(folder / "inputs.npz")]) == 0
    assert "accuracy" in capsys.readouterr().out.lower()


def test_the_default_texts_fit_robertas_positions_and_one_capture(tmp_path, capsys):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 23}
    config = transformers.RobertaConfig(
        num_hidden_layers=1, max_position_embeddings=42, pad_token_id=1, **sizes
    )
    transformers.RobertaForMaskedLM(config).save_pretrained(tiny.write_tokenizer(tmp_path))
    assert main(["port", str(tmp_path), "--json"]) == 0
    inputs = json.loads(capsys.readouterr().out)["inputs"]
    assert (inputs["source"], inputs["batches"], inputs["longest"]) == ("model-written", 9, 40)


@pytest.mark.parametrize("kind", ["BartForConditionalGeneration", "GPT2ForSequenceClassification"])
def test_the_default_texts_suit_a_decoder_and_a_model_without_padding(kind, tmp_path):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "max_position_embeddings": 30}
    layers = {"num_hidden_layers": 1, "decoder_layers": 1}
    build = getattr(transformers, kind)
    model = build(build.config_class(vocab_size=23, eos_token_id=3, **sizes, **layers)).eval()
    batches, _ = hub.example_batches(Source(tiny.write_tokenizer(tmp_path)), model, None)
    assert len({tuple(batch.kwargs) for batch in batches}) == 1
    assert all(model(**batch.kwargs).logits.isfinite().all() for batch in batches)
