"""Pretrained transformer encoders: DINOv2 for images and BERT for text, from Hugging Face's safetensors format."""

import json
import re
from pathlib import Path
from typing import TypedDict, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from must_da.console import UserError
from must_da.downloads import get_pretrained_file
from must_da.resnet import ImageNetNormalize

MAX_TOKENS = 128  # Of a longer text, Bert reads the first and the last half of this many tokens.
# Regular expressions for Hugging Face's parameter names, with ours.
PARAMETER_NAMES = {
    r"^(bert|dinov2)\.": "",
    r"encoder\.layer": "blocks",
    r"attention\.(self|attention)\.": "",
    r"attention\.output\.dense": "projection",
    r"attention\.output\.LayerNorm": "norm1",
    r"intermediate\.dense|mlp\.fc1": "fc1",
    r"output\.dense|mlp\.fc2": "fc2",
    r"output\.LayerNorm": "norm2",
    r"layer_scale(\d)\.lambda1": r"scale\1",
    r"embeddings\.LayerNorm|^layernorm": "norm",
    r"patch_embeddings\.projection": "patch_embeddings",
    r"^embeddings\.": "",
}


class Architecture(TypedDict):
    """The keys that we read from a model's config.json."""

    model_type: str
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    layer_norm_eps: float
    intermediate_size: int
    vocab_size: int  # BERT only.
    max_position_embeddings: int  # BERT only.
    patch_size: int  # DINOv2 only.


class Block(nn.Module):
    """Self-attention and an MLP on tokens (N, T, D). The subclasses differ in where they normalize."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width = architecture["hidden_size"]
        self.head_count = architecture["num_attention_heads"]
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.projection = nn.Linear(width, width)
        self.fc1 = nn.Linear(width, architecture["intermediate_size"])
        self.fc2 = nn.Linear(architecture["intermediate_size"], width)
        self.norm1 = nn.LayerNorm(width, architecture["layer_norm_eps"])
        self.norm2 = nn.LayerNorm(width, architecture["layer_norm_eps"])

    def apply_attention(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        query, key, value = (
            layer(x).unflatten(2, (self.head_count, -1)).transpose(1, 2)  # (N, heads, T, D / heads)
            for layer in (self.query, self.key, self.value)
        )
        attended = F.scaled_dot_product_attention(query, key, value, mask)
        return self.projection(attended.transpose(1, 2).flatten(2))

    def apply_mlp(self, x: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(x)))


class BertBlock(Block):
    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = self.norm1(x + self.apply_attention(x, mask))
        return self.norm2(x + self.apply_mlp(x))


class DinoBlock(Block):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        self.scale1 = nn.Parameter(torch.ones(architecture["hidden_size"]))
        self.scale2 = nn.Parameter(torch.ones(architecture["hidden_size"]))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.scale1 * self.apply_attention(self.norm1(x))
        return x + self.scale2 * self.apply_mlp(self.norm2(x))


class Bert(nn.Module):
    """Map token IDs and a mask, both (N, T) and padded on the right, to the mean of the token features, (N, D).

    The features of a table's other columns, if any, are appended.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width = architecture["hidden_size"]
        self.architecture = architecture
        self.word_embeddings = nn.Embedding(architecture["vocab_size"], width)
        self.position_embeddings = nn.Embedding(architecture["max_position_embeddings"], width)
        self.token_type_embeddings = nn.Embedding(2, width)
        self.norm = nn.LayerNorm(width, architecture["layer_norm_eps"])
        self.blocks = nn.ModuleList(BertBlock(architecture) for _ in range(architecture["num_hidden_layers"]))

    def forward(self, input_ids: Tensor, attention_mask: Tensor, column_features: Tensor | None = None) -> Tensor:
        positions = torch.arange(MAX_TOKENS, device=input_ids.device)[: input_ids.shape[1]]
        excess_count = (attention_mask.sum(dim=1, keepdim=True) - MAX_TOKENS).clamp(min=0)  # (N, 1)
        indices = torch.where(positions < MAX_TOKENS // 2, positions, positions + excess_count)
        input_ids = input_ids.gather(1, indices)
        attention_mask = attention_mask.gather(1, indices)

        x = self.word_embeddings(input_ids) + self.position_embeddings(positions) + self.token_type_embeddings.weight[0]
        x = self.norm(x)
        for block in self.blocks:
            x = block(x, attention_mask[:, None, None, :] > 0)
        weights = attention_mask[:, :, None].to(x.dtype)
        mean = (x * weights).sum(dim=1) / weights.sum(dim=1)
        return mean if column_features is None else torch.cat([mean, column_features], dim=1)


class Dinov2(nn.Module):
    """Map images (N, 3, image_size, image_size) in [0, 1] to the features of the class token, (N, D)."""

    def __init__(self, architecture: Architecture, image_size: int) -> None:
        super().__init__()
        width = architecture["hidden_size"]
        patch_size = architecture["patch_size"]
        self.architecture = architecture
        self.grid_size = image_size // patch_size
        if self.grid_size == 0:
            raise UserError(f"--image-size is {image_size}; this backbone needs at least {patch_size}")
        self.normalize = ImageNetNormalize()
        self.patch_embeddings = nn.Conv2d(3, width, patch_size, stride=patch_size)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.position_embeddings = nn.Parameter(torch.zeros(1, 1 + self.grid_size**2, width))
        self.blocks = nn.Sequential(*(DinoBlock(architecture) for _ in range(architecture["num_hidden_layers"])))
        self.norm = nn.LayerNorm(width, architecture["layer_norm_eps"])

    def forward(self, x: Tensor) -> Tensor:
        patches = self.patch_embeddings(self.normalize(x)).flatten(2).transpose(1, 2)  # (N, grid_size², D)
        tokens = torch.cat([self.cls_token.expand(x.shape[0], -1, -1), patches], dim=1)
        return self.norm(self.blocks(tokens + self.position_embeddings)[:, 0])


def create_transformer(architecture: Architecture, image_size: int) -> Bert | Dinov2:
    if architecture["model_type"] == "dinov2":
        return Dinov2(architecture, image_size)
    return Bert(architecture)


def resize_position_embeddings(embeddings: Tensor, grid_size: int) -> Tensor:
    """Resize the embeddings of a class token and a square grid of patches, (1, 1 + G², D), to another G."""
    stored_size = round((embeddings.shape[1] - 1) ** 0.5)
    grid = embeddings[:, 1:].unflatten(1, (stored_size, stored_size)).permute(0, 3, 1, 2)
    grid = F.interpolate(grid.float(), grid_size, mode="bicubic")
    return torch.cat([embeddings[:, :1], grid.flatten(2).transpose(1, 2)], dim=1)


def rename_parameter(name: str) -> str:
    for pattern, replacement in PARAMETER_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def load_transformer(name: str, model_type: str, image_size: int = 0) -> Bert | Dinov2:
    """Load the hub repository or local directory `name`, which must have a model of model_type `bert` or `dinov2`."""
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    fallback = "bag-of-words" if model_type == "bert" else "cnn32"
    remedy = f"pass its directory as --backbone, or pass --backbone {fallback}"
    try:
        settings = json.loads(Path(get_pretrained_file(name, "config.json", remedy)).read_text("utf-8"))
        if settings["model_type"] != model_type:
            raise UserError(f"--backbone {name} is a {settings['model_type']} model; this data needs {model_type}")
        settings.setdefault("intermediate_size", settings.get("mlp_ratio", 4) * settings["hidden_size"])
        architecture = cast(Architecture, {key: settings.get(key, 0) for key in Architecture.__annotations__})
        encoder = create_transformer(architecture, image_size)
        stored = load_file(get_pretrained_file(name, "model.safetensors", remedy))
        weights = {rename_parameter(key): tensor for key, tensor in stored.items()}
        if isinstance(encoder, Dinov2):
            weights["position_embeddings"] = resize_position_embeddings(
                weights["position_embeddings"], encoder.grid_size
            )
        encoder.load_state_dict({key: weights[key] for key in encoder.state_dict()})
    except (KeyError, ValueError, RuntimeError, SafetensorError) as error:
        raise UserError(f"--backbone {name} is not a supported {model_type} model ({error!r})") from error
    return encoder.eval()
