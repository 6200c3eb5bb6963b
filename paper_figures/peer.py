"""The speed benchmark's peer: skada's DANN, with our CNN on the same data. It needs `pip install skada skorch`."""

import warnings
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from must_da.data import Problem, concatenate_domains
from must_da.models import MultiDomainNetwork, convert_input, create_body

SETTINGS = ((1e-3, 0.1), (3e-3, 0.1), (3e-3, 1.0))  # Adam's learning rate, and the weight of the domain loss.
EPOCHS = 2


class Classifier(nn.Module):
    def __init__(self, backbone: str, problem: Problem) -> None:
        super().__init__()
        *layers, self.head = create_body(backbone, problem.target.x.shape[1:], len(problem.classes)).children()
        self.features = nn.Sequential(*layers).to(memory_format=torch.channels_last)

    def forward(self, x: Tensor, sample_weight: Tensor | None = None) -> Tensor:
        return self.head(self.features(x))


def train_dann(problem: Problem, backbone: str, lr: float, weight: float) -> Iterator[MultiDomainNetwork]:
    """Yield the network after each epoch over the pooled sources."""
    from skada.deep import DANN
    from skada.deep.modules import DomainClassifier

    sources = concatenate_domains(problem.sources)
    x = convert_input(torch.from_numpy(np.concatenate([sources.x, problem.target.x]))).numpy()
    y = np.concatenate([sources.y, np.full(len(problem.target), -1)])
    sample_domain = np.where(y >= 0, 1, -1)
    torch.manual_seed(0)
    network = Classifier(backbone, problem)
    discriminator = DomainClassifier(network.head.in_features)
    discriminator.classifier[-1] = nn.Sigmoid()  # skada's default is a softmax of one logit, which is constant.
    settings = dict(optimizer=torch.optim.Adam, lr=lr, batch_size=64, max_epochs=1, train_split=None, verbose=0)
    estimator = DANN(network, "features", weight, discriminator, **settings)
    for _ in range(EPOCHS):
        with warnings.catch_warnings(action="ignore"):
            estimator.partial_fit({"X": x, "sample_domain": sample_domain}, y)
        snapshot = Classifier(backbone, problem)  # Without the hooks that skada attaches to `network`.
        snapshot.load_state_dict(network.state_dict())
        yield MultiDomainNetwork(snapshot, domain_count=1)
