"""MOON (Li, He and Song, 2021): a contrastive loss on features.

It draws a row's features toward the shared model's, and away from those of the site's last model.
They are what the last layer takes in: the paper's projection head is left out.
"""

from torch import Tensor
from torch.nn.functional import cosine_similarity, softplus

from fedshift.learning.outputs import Batch
from fedshift.methods.method import Method, NodeRound
from fedshift.support.arrays import Weights


class MOON(Method):
    title = "MOON"
    options = {"contrast": 1.0, "temperature": 0.5}  # the paper's μ and τ

    def further_loss(self, node: NodeRound, batch: Batch) -> Tensor:
        """−log(eˢ / (eˢ + eᵖ)). In a site's first round s = p, which trains nothing."""
        shared = cosine_similarity(batch.features, batch.frozen().features)
        previous = cosine_similarity(batch.features, batch.frozen(node.state).features)
        weight: float = self.options["contrast"]
        return weight * softplus((previous - shared) / self.options["temperature"])

    def contribute(self, node: NodeRound, trained: Weights) -> Weights:
        node.state.update(trained)
        return {}
