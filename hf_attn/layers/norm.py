"""RMSNorm through torch's own operator, which is one kernel each way on CUDA."""

import torch
import torch.nn.functional as F
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """The norm over the last dimension, in the wider of x's and the weight's dtypes.

    >>> rms_norm(torch.full((2,), 3.0), torch.tensor([1.0, 2.0]), eps=0.0)
    tensor([1., 2.])
    """
    dtype = torch.promote_types(x.dtype, weight.dtype)
    # Autocast would copy x to fp32, although the kernel sums in fp32 by itself.
    with torch.autocast(x.device.type, enabled=False):
        return F.rms_norm(x.to(dtype), weight.shape, weight.to(dtype), eps)
