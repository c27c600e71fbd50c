"""The probes' classifier: multinomial logistic regression."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from w2v.utils.process import heartbeat

_PENALTIES = (1e-1, 1e-2, 1e-3, 1e-4)
_TUNING_ROWS = 20_000  # the penalty is chosen on about this many, to save time


class Fit(NamedTuple):
    accuracy: float
    shares: list[float]  # of each layer in their sum


def fit_and_score(train: tuple[Tensor, Tensor], groups: Tensor, test: tuple[Tensor, Tensor]) -> Fit:
    """Each set is (features [layers, rows, width], labels). The features are changed in place.

    Several layers are standardised and added up, with weights that are learnt too. Each kind of
    features gets the L2 penalty that suits it, chosen on a quarter of the training `groups`
    (speakers, or else utterances), so that no baseline loses by a bad setting.
    """
    x, labels = train
    mean = x.mean(1, keepdim=True)
    std = x.std(1, correction=0, keepdim=True) + 1e-5
    x = x.sub_(mean).div_(std)
    held = groups.unique(return_inverse=True)[1] % 4 == 1
    penalty = _PENALTIES[1]
    model = blank = _Model(torch.zeros(x.shape[2] + 1, int(labels.max()) + 1), torch.zeros(len(x)))
    if held.any():
        thinned = slice(None, None, 1 + len(labels) // _TUNING_ROWS)
        parts = (part.nonzero()[thinned, 0] for part in (~held, held))
        fitting, checking = ((x[:, rows], labels[rows]) for rows in parts)
        scores = {}
        for candidate in _PENALTIES:
            model = _fit(*fitting, candidate, model)
            scores[candidate] = model.accuracy(*checking)
        penalty = max(scores, key=lambda candidate: scores[candidate])
    model = _fit(x, labels, penalty, blank)
    accuracy = model.accuracy(test[0].sub_(mean).div_(std), test[1])
    return Fit(accuracy, model.mixing.softmax(0).tolist())


class _Model(NamedTuple):
    weights: Tensor  # [width + 1, classes]; the last row is the bias
    mixing: Tensor  # [layers], before a softmax

    def logits(self, x: Tensor) -> Tensor:
        mixed = torch.tensordot(self.mixing.softmax(0), x, dims=1) if len(x) > 1 else x[0]
        return mixed @ self.weights[:-1] + self.weights[-1]

    def accuracy(self, x: Tensor, labels: Tensor) -> float:
        return float((self.logits(x).argmax(1) == labels).float().mean())


@torch.enable_grad()
def _fit(x: Tensor, labels: Tensor, penalty: float, start: _Model) -> _Model:
    model = _Model(*(tensor.clone().requires_grad_() for tensor in start))
    search = torch.optim.LBFGS(model, max_iter=100, history_size=10, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        search.zero_grad()
        loss = F.cross_entropy(model.logits(x), labels)
        # A mix varies less than one layer, and so needs larger weights. Unless the mix had a
        # penalty too, the weights' penalty would drive all of it to one layer.
        loss = loss + penalty * (model.weights[:-1].square().sum() + model.mixing.square().sum())
        loss.backward()
        heartbeat()
        return loss

    search.step(objective)
    return _Model(*(tensor.detach() for tensor in model))
