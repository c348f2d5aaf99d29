import torch

from densedisp_edge.nn.refine import Refine


def test_refine_clamps_and_penalizes_excess_logit():
    """The penalty applies even where the loss has no gradient, as at pixels without ground truth."""
    refine, coarse_disparity = Refine((1,)), torch.arange(16.0).view(1, 1, 4, 4)
    logits = torch.zeros(1, refine.logit_channels, 4, 4)
    logits[0, -2, 1, 1] = 5000
    disparity, _ = refine(coarse_disparity, logits.requires_grad_(), torch.empty(1, 3, 8, 8), 32)
    (0 * disparity).sum().backward()
    assert disparity.isfinite().all()
    assert torch.equal(logits.grad > 0, logits > 0)
    assert logits.grad.isfinite().all()
