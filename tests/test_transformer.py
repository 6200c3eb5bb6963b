"""Pretrained encoders and their cached features, with tiny random models."""

import numpy as np
import pytest
import torch
from helpers import CPU, create_review_frame, load_frame, write_image_directories, write_transformer
from torch import nn

from must_da import defaults, transformer, user_data
from must_da.config import Config
from must_da.console import UserError
from must_da.defaults import resolve_config
from must_da.features import encode_texts
from must_da.text import load_pretrained_tokenizer
from must_da.transformer import load_transformer


def test_bert_ignores_padding_and_reads_both_ends_of_a_long_text():
    bert = load_transformer(write_transformer("bert", "bert"), "bert")
    ids = torch.randint(64, (1, 300), generator=torch.Generator().manual_seed(0))
    half = transformer.MAX_TOKENS // 2
    for length, expected_ids in ((20, ids[:, :20]), (250, torch.cat([ids[:, :half], ids[:, 250 - half : 250]], dim=1))):
        mask = (torch.arange(300) < length).long()[None]
        torch.testing.assert_close(bert(ids, mask), bert(expected_ids, torch.ones_like(expected_ids)))


@pytest.mark.parametrize("model_type", ["bert", "dinov2"])
def test_a_block_equals_pytorchs_encoder_layer(model_type):
    block = load_transformer(write_transformer("model", model_type), model_type, 28).blocks[0]
    reference = nn.TransformerEncoderLayer(
        16, 2, 64, 0.0, "gelu", 1e-6, batch_first=True, norm_first=model_type == "dinov2"
    )
    reference.linear1, reference.linear2, reference.norm1, reference.norm2 = (
        block.fc1,
        block.fc2,
        block.norm1,
        block.norm2,
    )
    reference.self_attn.out_proj = block.projection
    reference.self_attn.in_proj_weight.data = torch.cat([block.query.weight, block.key.weight, block.value.weight])
    reference.self_attn.in_proj_bias.data = torch.cat([block.query.bias, block.key.bias, block.value.bias])
    x = torch.randn(2, 5, 16, generator=torch.Generator().manual_seed(0))
    if model_type == "dinov2":
        block.scale1.data[:] = block.scale2.data[:] = 1
    torch.testing.assert_close(block(x, None) if model_type == "bert" else block(x), reference(x), atol=1e-4, rtol=1e-4)


def test_each_distinct_text_is_encoded_once():
    directory = write_transformer("bert", "bert")
    bert, tokenizer = load_transformer(directory, "bert"), load_pretrained_tokenizer(directory)
    batch_sizes = []
    bert.register_forward_hook(lambda module, inputs, output: batch_sizes.append(len(output)))
    texts = np.array(["very good", "bad", "very good"], object)
    first, second = (encode_texts(texts, tokenizer, bert) for _ in range(2))
    assert batch_sizes == [2] and np.array_equal(first, second) and np.array_equal(first[0], first[2])


@pytest.mark.parametrize(
    "words, is_frozen",
    [(("bad", "good"), True), (("плохо очень", "хорошо очень"), False), (("悪いです", "良いです"), False)],
)
def test_text_that_the_encoder_does_not_know_gets_a_bag_of_words(monkeypatch, words, is_frozen):
    monkeypatch.setattr(defaults, "DEFAULT_TEXT_ENCODER", write_transformer("bert", "bert"))
    frame = create_review_frame(words=words)
    if not is_frozen:
        frame["note"] = frame["note"].str.replace("very", "")
    config = resolve_config(load_frame(frame, text_column=("note",)), {}, CPU)
    assert (config.freeze == "yes") == is_frozen


@pytest.mark.parametrize(
    "options, backbone",
    [
        ({}, "facebook/dinov2-small"),
        ({"freeze": "no"}, "resnet50"),
        ({"weights": "file"}, "resnet50"),
        ({"backbone": "resnet18"}, "resnet18"),
    ],
)
def test_the_default_backbone_of_photos(options, backbone):
    problem = user_data.load_problem(Config(data=str(write_image_directories("images", 3, size=80)), target="night"))
    assert resolve_config(problem, options, CPU).backbone == backbone


def test_a_model_of_the_wrong_type_is_refused():
    with pytest.raises(UserError, match="is a bert model"):
        load_transformer(write_transformer("bert", "bert"), "dinov2", 28)
