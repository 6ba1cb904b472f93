import numpy as np


def is_unsure(probabilities: np.ndarray) -> bool:
    """Whether the small model's entropy is above two nats."""
    return -np.sum(probabilities * np.log(probabilities + 1e-30)) > 2
