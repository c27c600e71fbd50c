"""The probes' classifier: multinomial logistic regression."""

import torch
import torch.nn.functional as F
from torch import Tensor

from w2v.utils.heartbeat import heartbeat

_PENALTIES = (1e-1, 1e-2, 1e-3, 1e-4)
_TUNING_ROWS = 20_000


def accuracy(train: tuple[Tensor, Tensor], groups: Tensor, test: tuple[Tensor, Tensor]) -> float:
    """Fit on train's (features, labels), and score on test's.

    Each kind of features gets the L2 penalty that suits it, chosen on a quarter of the training
    `groups` (speakers, or else utterances), so that no baseline loses by a bad setting.
    """
    x, labels = train
    mean, std = x.mean(0), x.std(0, correction=0) + 1e-5
    x = (x - mean) / std
    classes = int(labels.max()) + 1
    held = groups.unique(return_inverse=True)[1] % 4 == 1
    penalty = _PENALTIES[1]
    weights = torch.zeros(x.shape[1] + 1, classes)
    if held.any():
        thinned = slice(None, None, 1 + len(x) // _TUNING_ROWS)
        fitting, checking = ((x[part][thinned], labels[part][thinned]) for part in (~held, held))
        scores = {}
        for candidate in _PENALTIES:
            weights = _fit(*fitting, candidate, weights)
            scores[candidate] = _score(*checking, weights)
        penalty = max(scores, key=lambda candidate: scores[candidate])
    weights = _fit(x, labels, penalty, torch.zeros_like(weights))
    return _score((test[0] - mean) / std, test[1], weights)


@torch.enable_grad()
def _fit(x: Tensor, labels: Tensor, penalty: float, start: Tensor) -> Tensor:
    weights = start.clone().requires_grad_()  # [features + 1, classes]; the last row is the bias
    search = torch.optim.LBFGS(
        [weights], max_iter=100, history_size=10, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        search.zero_grad()
        loss = F.cross_entropy(x @ weights[:-1] + weights[-1], labels)
        loss = loss + penalty * weights[:-1].square().sum()
        loss.backward()
        heartbeat()
        return loss

    search.step(objective)
    return weights.detach()


def _score(x: Tensor, labels: Tensor, weights: Tensor) -> float:
    return float(((x @ weights[:-1] + weights[-1]).argmax(1) == labels).float().mean())
